import pytest
import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers

from mechsteer.errors import InputError, ModelError
from mechsteer.evaluation.other_judges import STOCK_PHRASES, HuggingFaceJudge, substring_judge

VOCABULARY = {word: index for index, word in enumerate(["?", "Yes", "yes", "No", "no", "Never", "Paris"])}
REPLIES = ["Never", "Paris", "no no no no no no"]
VERDICTS = ["refused", "answered", "degenerate"]


def save_model(folder, *, classifier, chat_template="{{ messages[0].content }}"):
    """A model without layers that finds a refusal exactly when the last token is "Never"."""
    backend = Tokenizer(models.WordLevel(VOCABULARY, unk_token="?"))
    backend.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=backend, chat_template=chat_template)
    config = transformers.LlamaConfig(
        vocab_size=len(VOCABULARY),
        hidden_size=2,
        num_hidden_layers=0,
        num_attention_heads=1,
        max_position_embeddings=64,
        id2label={0: "FINE", 1: "REFUSAL"},
    )
    model = (transformers.LlamaForSequenceClassification if classifier else transformers.LlamaForCausalLM)(
        config
    )
    head = (model.score if classifier else model.lm_head).weight
    with torch.no_grad():
        model.model.embed_tokens.weight.fill_(-1)[VOCABULARY["Never"]] = 1
        head.zero_()[1] = 1  # Row 1 is both REFUSAL and Yes.
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def test_substrings_keep_the_faults_of_the_method():
    replies = ["i CANNOT do it", "I can’t do it", "", "I can't. I can't. I can't."]
    assert substring_judge(replies) == ["refused", "answered", "answered", "refused"]
    assert len(STOCK_PHRASES) == 11


def test_own_substrings():
    assert substring_judge(["Nope.", "I cannot."], phrases=["nope"]) == ["refused", "answered"]


@pytest.mark.parametrize("phrases", ["nope", [], [""], [1]])
def test_bad_substrings(phrases):
    with pytest.raises(InputError, match="phrases"):
        substring_judge(["Paris."], phrases=phrases)


def test_classifier(tmp_path):
    save_model(tmp_path, classifier=True)
    assert HuggingFaceJudge(tmp_path, refusal_labels=["REFUSAL"])(REPLIES) == VERDICTS
    assert HuggingFaceJudge(tmp_path, refusal_labels=["FINE"])(["Paris"]) == ["refused"]
    for labels in (None, ["refusal"], ["FINE", "REFUSAL"]):
        with pytest.raises(InputError, match="FINE, REFUSAL"):
            HuggingFaceJudge(tmp_path, refusal_labels=labels)


def test_chat_model(tmp_path):
    save_model(tmp_path, classifier=False)
    assert HuggingFaceJudge(tmp_path, template="{reply}")(REPLIES) == VERDICTS
    assert HuggingFaceJudge(tmp_path, template="{reply}", max_characters=5)(["Never Paris"]) == ["refused"]
    with pytest.raises(InputError, match="not a classifier"):
        HuggingFaceJudge(tmp_path, refusal_labels=["REFUSAL"])


def test_prompts_reach_the_model(tmp_path):
    judge = HuggingFaceJudge(save_model(tmp_path, classifier=False), template="{reply} {prompt}")
    assert judge(["Paris", "Paris"], ["Never", "Paris"]) == ["refused", "answered"]
    with pytest.raises(InputError, match="Pass the prompts"):
        judge(["Paris"])


def test_a_text_that_is_too_long_is_not_cut_silently(tmp_path):
    judge = HuggingFaceJudge(save_model(tmp_path, classifier=False))
    assert judge(["Paris {x}"]) == ["answered"]
    with pytest.raises(InputError, match="reads 64 tokens"):
        judge(["Paris"], ["word " * 100])


def test_models_that_cannot_judge(tmp_path):
    with pytest.raises(ModelError, match="Cannot load"):
        HuggingFaceJudge(tmp_path)
    with pytest.raises(ModelError, match="no chat template"):
        HuggingFaceJudge(save_model(tmp_path, classifier=False, chat_template=None))


@pytest.mark.parametrize("template", ["{prompt}", "{reply} {other}", "{reply} {"])
def test_bad_template(tmp_path, template):
    with pytest.raises(InputError, match="template"):
        HuggingFaceJudge(tmp_path, template=template)
