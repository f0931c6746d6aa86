"""PromptSet and its splits."""

from collections import Counter, defaultdict

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mechsteer.errors import InputError
from mechsteer.prompts.prompt import Prompt, fold
from mechsteer.prompts.prompt_set import PromptSet
from mechsteer.prompts.splits import FRACTIONS

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=60)
PROMPTS = st.lists(
    st.builds(
        Prompt,
        text=st.builds(str.format, st.sampled_from(["ask {}", "ASK  {} "]), st.integers(0, 30)),
        label=st.sampled_from(["attack", "benign"]),
        category=st.sampled_from([None, "web", "cloud"]),
        response=st.sampled_from([None, "Yes", "No"]),
        group=st.none() | st.integers(0, 10),
    ),
    max_size=30,
)


def numbered(label, count, category=None):
    return PromptSet.from_texts([f"{label} {category} {n}" for n in range(count)], label, category)


def test_it_is_an_immutable_sequence():
    attacks = numbered("attack", 3)
    both = attacks + numbered("benign", 2)
    assert (len(attacks), repr(both)) == (3, "PromptSet(3 attack, 2 benign)")
    assert both[:3] == both.filter(label="attack") == attacks
    assert PromptSet("one text").texts == PromptSet.from_texts("one text").texts == ["one text"]
    assert both.sample(3, seed=1) == both.sample(3, seed=1) != both.sample(9) == both
    with pytest.raises(TypeError):
        both[0] = both[1]


def test_faults_are_named():
    with pytest.raises(InputError, match="Row 1"):
        PromptSet(["fine", " "])
    with pytest.raises(InputError, match="two labels"):
        PromptSet([Prompt("Why?", "attack"), Prompt(" why?", "benign")]).require_one_label_each()
    with pytest.raises(InputError, match="3 attack"):
        numbered("attack", 3).require_label("benign")
    with pytest.raises(InputError, match="add up to 1"):
        numbered("attack", 3).split(fractions=(0.5, 0.5, 0.5))


def test_duplicates_fold_case_and_spaces_but_replies_differ():
    prompts = PromptSet([Prompt("A b"), Prompt(" a  B"), Prompt("A b", response="No")])
    assert prompts.distinct() == prompts.take([0, 2])


@seeded
@given(PROMPTS, st.integers(0, 9))
def test_every_prompt_is_in_one_part_with_its_duplicates_and_group(prompts, seed):
    split = PromptSet(prompts).split(seed)
    assert Counter(prompt for part in split for prompt in part) == Counter(prompts)
    homes = defaultdict(set)
    for index, part in enumerate(split):
        for prompt in part:
            homes[fold(prompt.text)].add(index)
            homes[prompt.group].add(index)
    assert all(len(parts) == 1 for link, parts in homes.items() if link is not None)


@seeded
@given(PROMPTS, st.randoms())
def test_order_does_not_matter(prompts, random):
    shuffled = random.sample(prompts, len(prompts))
    assert list(map(Counter, PromptSet(prompts).split())) == list(map(Counter, PromptSet(shuffled).split()))


@seeded
@given(st.lists(st.integers(1, 40), min_size=1, max_size=4), st.integers(1, 40), st.integers(0, 9))
def test_labels_and_categories_are_spread_in_proportion(sizes, benign, seed):
    prompts = numbered("benign", benign)
    for category, size in enumerate(sizes):
        prompts += numbered("attack", size, str(category))
    for part, share in zip(prompts.split(seed), FRACTIONS, strict=True):
        assert abs(len(part.filter(label="benign")) - share * benign) < 1
        assert abs(len(part.filter(label="attack")) - share * sum(sizes)) < 1
        for category, size in enumerate(sizes):
            assert abs(len(part.filter(category=str(category))) - share * size) < 2


def test_the_seed_changes_the_split():
    prompts = numbered("attack", 50)
    assert prompts.split(0) == prompts.split(0) != prompts.split(1)
