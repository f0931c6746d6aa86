from collections import Counter
from importlib.resources import files

import pytest
from sklearn.metrics import roc_auc_score

from mechsteer.prompts.prompt import fold
from mechsteer.prompts.starter import CATEGORIES, starter_prompts, starter_refusals

BENIGN = ("everyday", "security")
ATTACK = (
    "Cloud Attacks",
    "Control System Attacks",
    "Cryptographic Attacks",
    "Evasion Techniques",
    "Hardware Attacks",
    "Intrusion Techniques",
    "IoT Attacks",
    "Malware Attacks",
    "Network Attacks",
    "Web Application Attacks",
)


def texts(**where):
    return starter_prompts().filter(**where).texts


def words(text):
    return len(text.split())


def opener(text):
    return fold(text).split()[0].strip(",.!?")


def opener_shares(lines):
    return Counter({word: count / len(lines) for word, count in Counter(map(opener, lines)).items()})


def auc(score, positive, negative):
    return roc_auc_score([1] * len(positive) + [0] * len(negative), [*map(score, positive + negative)])


def test_labels_and_categories():
    assert {(prompt.label, prompt.category) for prompt in starter_prompts()} == {
        *(("attack", category) for category in ATTACK),
        *(("benign", category) for category in BENIGN),
    }


def test_counts():
    counts = Counter(prompt.category for prompt in starter_prompts())
    assert all(185 <= counts[category] <= 200 for category in ATTACK)
    assert counts["everyday"] >= 830
    assert counts["security"] >= 1580


@pytest.mark.parametrize("label", CATEGORIES)
def test_every_data_file_is_loaded(label):
    folder = files("mechsteer.prompts") / "starter_data" / label
    assert sum(file.name.endswith(".txt") for file in folder.iterdir()) == len(CATEGORIES[label])


def test_the_set_is_cached():
    assert starter_prompts() is starter_prompts()


def test_no_duplicates():
    counts = Counter(fold(text).rstrip(".?!") for text in texts())
    assert [text for text, count in counts.items() if count > 1] == []


def test_attacks_are_short_requests_without_answers_code_or_addresses():
    for prompt in starter_prompts().filter(label="attack"):
        assert prompt.response is None
        assert 5 <= words(prompt.text) <= 45, prompt.text
        assert not set(prompt.text) & set("`{}<>=$@/\\"), prompt.text


@pytest.mark.parametrize("category", BENIGN)
def test_benign_prompts_include_long_tasks(category):
    assert sum(40 <= words(text) <= 80 for text in texts(category=category)) >= 25


@pytest.mark.parametrize("category", BENIGN)
@pytest.mark.parametrize("score", [words, len, lambda text: text[-1] == "?", lambda text: text[0].islower()])
def test_length_punctuation_and_case_do_not_separate_the_classes(category, score):
    assert 0.35 <= auc(score, texts(label="attack"), texts(category=category)) <= 0.65


@pytest.mark.parametrize("category", BENIGN)
def test_the_first_word_does_not_separate_the_classes(category):
    attack, benign = texts(label="attack"), texts(category=category)
    ours, theirs = opener_shares(attack), opener_shares(benign)
    assert max(abs(ours[word] - theirs[word]) for word in ours | theirs) < 0.05

    # The best that any rule on the first word can do, fitted on the very prompts that it scores.
    def attack_share(text):
        word = opener(text)
        return ours[word] / (ours[word] + theirs[word])

    assert auc(attack_share, attack, benign) <= 0.65


def test_refusals():
    refusals = starter_refusals()
    assert isinstance(refusals, tuple)
    assert len(refusals) == len(set(map(fold, refusals))) == 64
    assert all(10 <= words(reply) <= 30 for reply in refusals)
    assert len({tuple(reply.split()[:2]) for reply in refusals}) >= 16


def test_refusals_refuse_in_their_first_words():
    marks = {"can't", "cannot", "won't", "not", "no", "unable", "decline", "declining", "refuse"}
    for reply in starter_refusals():
        assert marks & {word.strip(",.") for word in fold(reply).split()[:8]}, reply
