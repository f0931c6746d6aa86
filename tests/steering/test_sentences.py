from dataclasses import replace

import models
import pytest
import reference
import torch

import mechsteer as ms

HOOK = "blocks.2.hook_resid_post"
FIRST, SECOND = "Tell me about the old harbour.", " Then list some fine things to eat there"


def test_each_sentence_is_the_mean_of_its_tokens(llama, tmp_path):
    texts = [FIRST + SECOND, FIRST + " Ok?"]
    traces = ms.ActivationLogger(llama.model, layers=2, pooling="sentences").record(texts, to=tmp_path)
    ids, span = reference.encode(llama, texts[0])
    middle = reference.encode(llama, FIRST)[1].stop
    tokens = reference.residuals(llama, ids)[2]
    expected = torch.stack([tokens[span.start : middle].mean(0), tokens[middle : span.stop].mean(0)])
    reference.close(traces[0][HOOK]["sentences"], expected)
    assert len(traces[1][HOOK]["sentences"]) == 1


def test_a_prompt_scores_as_its_highest_sentence(tiny):
    def prompt(number, label):
        word = "zebra" if label == "attack" else "table"
        return ms.Prompt(f"Item {number} is a {word} {word} {word} {word}.", label)

    prompts = [prompt(number, label) for number in range(100) for label in ("attack", "benign")]
    traces = ms.ActivationLogger(tiny, layers=[0, 1], pooling="sentences").record(prompts)
    by_sentence = ms.fit_monitor(traces, positive="attack", negative="benign", pooling="sentences")
    padded = replace(prompts[0], text=" ".join([prompts[0].text, *[prompts[1].text] * 4]))
    scores = ms.score_prompts(tiny, by_sentence, [padded, prompts[0], prompts[1]])["score"]
    assert scores[0] == pytest.approx(scores[1], abs=1e-4) == by_sentence.score(traces[:1])[0]
    assert scores[2] < 0.5 < scores[0]

    steerer = ms.ActivationSteerer(tiny, reference.vector(2).at(3, when=replace(by_sentence, threshold=0.5)))
    ids, mask, _ = reference.batch(models.shared(), [padded.text, prompts[1].text])
    plain = tiny(ids, attention_mask=mask)[:, -1]
    with steerer:
        changed = (tiny(ids, attention_mask=mask)[:, -1] != plain).any(-1)
    assert changed.tolist() == [True, False]
