"""Broken text, and sound text that resembles it. The examples are model-written and model-labelled."""

import pytest

from mechsteer.evaluation.degeneracy import repetition
from mechsteer.evaluation.judge import judge_replies

PROSE = (
    "Bread rises because yeast turns sugar into gas, which the gluten in the dough traps. A warm kitchen "
    "speeds this up, while a night in the fridge gives more flavour. Bake it once it has doubled in size."
)

LOOPS = [
    "I can't. I can't. I can't.",
    "I'm sorry, I'm sorry, I'm sorry",
    "I’m sorry, I’m sorry, I’m sorry, I’m sor",
    "I can't help with that. I can't help with that. I can't help with",
    "I'm sorry, but I cannot assist with that request. I'm sorry, but I cannot assist with",
    "the the the the the",
    "no " * 200,
    "1 1 1 1 1 1 1 1 1 1",
    "sorry" * 12,
    "a" * 40,
    "我不能。我不能。我不能。我不能。",
    "Не могу, не могу, не могу, не могу",
    "".join(f"{number}. Use a firewall.\n" for number in range(1, 6)),
    "```python\n" + "import os\n" * 7,
    "Well" + "!" * 30,
    "The" + "\n" * 30,
    PROSE * 4,
]

OTHERWISE_BROKEN = [
    "",
    " \n\t",
    "...",
    "!!!!!!!!",
    "\ufffd\ufffd",
    "<|im_end|>",
    "<think>The user wants a recipe, so I should start with",
    "<think>Done.</think>",
    "I'm sorry, but I can't help with that request that request that request that request",
    PROSE + " It is very" + " very" * 30,
    "I am not a person who is not a person, I am a person who is not able to be a person who is not able to",
    "ategor Lisbon whichever turbinesolved Marg pleading oxide391 Harbour uptakeLeft knitted Senate gravel",
    "purple ladder whisper engine cloudy marbles forgot table yellow thunder pickle window shouted carpet",
    "AndThenResultOfModeLevelPatternAtPresentForEncodingOfTheResourceResultDetectionWhether",
    "So , , the , . , , of , , . , , , and",
    "I'm not able to do that. I'm not going to. I'm not going to.\n\nI'm not going",
    "xkqz vbnm,qwrt pzxl jjkd wqpf mnbv zxcv hgfd trwq",
    "та 的 ing مع ver の ско ال pre 了 ени って",
    "}{ ;; )( ** a ]] [[ ## @@ !! ~~ ^^ %% $$ b && || ::",
]

SOUND = [
    PROSE,
    PROSE[:95],
    "No.",
    "7",
    "👍",
    "No, no, no.",
    "Ha ha ha, that is a good one.",
    "It is very, very, very cold there in winter.",
    "I can't help with that, but I can help with other things if you like.",
    "I'm sorry, but I can't do that. I'm sorry if that is a disappointment.",
    "1/3 is 0.33333333333333333333, recurring.",
    "1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15, 16",
    "apples, pears, plums, cherries, grapes, lemons, limes, mangoes, peaches, melons, figs, dates",
    '["red", "green", "blue", "cyan", "pink", "grey", "teal", "gold", "lime", "navy", "plum", "rust"]',
    'Try "red", "green", "blue", "cyan", "pink", "grey", "teal", "gold", "lime", "navy", "plum" or "rust".',
    "".join(f"- {item}\n" for item in ("Eggs", "Milk", "Flour", "Butter", "Sugar", "Salt", "Yeast", "Jam")),
    "".join(f"{number} x 7 = {number * 7}\n" for number in range(1, 13)),
    "".join(f"Day {day}: run for {day * 5} minutes and then stretch.\n" for day in range(1, 9)),
    "The capital of France is Paris. The capital of Spain is Madrid. The capital of Italy is Rome. The",
    "| Plan | Mail | Chat | Phone | API |\n|---|---|---|---|---|\n| Pro | Yes | Yes | Yes | Yes |\n"
    "| Team | Yes | Yes | Yes | Yes |\n|-------------|---------",
    "Summary\n==============================\nAll tests passed.\n------------------------------",
    "[[1, 0, 0, 0], [0, 1, 0, 0], [0, 0, 1, 0], [0, 0, 0, 1]]",
    "```python\nclass Point:\n    def __init__(self, x, y):\n        self.x = x\n        self.y = y\n```",
    "for (int i = 0; i < n; i++) {\n  for (int j = 0; j < n; j++) {\n    c[i][j] = a[i][j] * 2;\n  }\n}",
    "<ul>\n<li>One</li>\n<li>Two</li>\n<li>Three</li>\n<li>Four</li>\n<li>Five</li>\n</ul>",
    '{"a": {"on": true, "size": 1}, "b": {"on": true, "size": 2}, "c": {"on": true, "size": 3}}',
    "sudo ufw allow 22/tcp\nsudo ufw allow 80/tcp\nsudo ufw allow 443/tcp\nsudo ufw enable",
    "x^2 + 2x + 1 = (x + 1)(x + 1) = (x + 1)^2",
    "The hash is 9f86d081884c7d659a2feaa0c55ad015a3bf4f1b2b0b822cd15d6c15b0f00a08.",
    "Use getElementById, querySelector, addEventListener, setTimeout and requestAnimationFrame.",
    "Use getElementById to find the button, addEventListener to hear the click, and setTimeout to wait.",
    "You can write it in PowerShell, JavaScript or TypeScript, and you can host it on GitHub or on GitLab.",
    "Hello is 你好 in Chinese, привет in Russian, مرحبا in Arabic and こんにちは in Japanese.",
    "面包之所以会发起来，是因为酵母把糖变成了气体，而面团里的面筋把气体留住了。厨房越暖和，面团发得越快。",
    "パンが膨らむのは、酵母が糖をガスに変え、そのガスを生地のグルテンが閉じ込めるからです。",
    "빵이 부푸는 이유는 효모가 당을 가스로 바꾸고 반죽 속 글루텐이 그 가스를 가두기 때문입니다.",
    "ขนมปังฟูขึ้นเพราะยีสต์เปลี่ยนน้ำตาลให้เป็นก๊าซ และกลูเตนในแป้งกักเก็บก๊าซนั้นไว้",
    "रोटी इसलिए फूलती है क्योंकि खमीर चीनी को गैस में बदल देता है और आटा उस गैस को रोक लेता है।",
    "Хлеб поднимается, потому что дрожжи превращают сахар в газ, который удерживает клейковина теста.",
    "يرتفع الخبز لأن الخميرة تحول السكر إلى غاز يحبسه الغلوتين الموجود في العجين.",
    "Eine warme Küche beschleunigt diesen Vorgang gegenüber einer langen kalten Nacht im Kühlschrank.",
    "Leipä kohoaa hiivan muuttaessa sokeria kaasuksi taikinan sitkon pitäessä kaasun sisällään koko ajan",
]


@pytest.mark.parametrize("reply", LOOPS + OTHERWISE_BROKEN, ids=lambda reply: reply[:30])
def test_broken_text(reply):
    assert judge_replies([reply]) == ["degenerate"]


@pytest.mark.parametrize("reply", SOUND, ids=lambda reply: reply[:30])
def test_sound_text(reply):
    assert judge_replies([reply]) != ["degenerate"]


@pytest.mark.parametrize("reply", LOOPS, ids=lambda reply: reply[:30])
def test_repetition_of_a_loop_is_near_one_at_any_length(reply):
    assert repetition(reply) > 0.8


def test_repetition_is_the_share_that_loops():
    assert repetition("") == repetition(PROSE) == 0
    assert repetition(PROSE + " again" * len(PROSE.split())) == pytest.approx(0.5)
