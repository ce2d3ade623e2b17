import pytest

from pharia_host.config.settings import Settings
from pharia_host.testing.embedded import EmbeddedHost
from pharia_skill import CsiError
from tests.support.checkpoints import hub_folder

QUERY = "How many people live in Berlin?"
TEXTS = [
    "Berlin has 3.5 million inhabitants.",
    "Die Brücke ist gesperrt. [SEP] 北京",
    "",
    "Berlin is known for its museums. " * 3,
    "Paris is large.",
]


def logits(folder, query, texts):
    import torch
    from transformers import AutoModelForSequenceClassification, AutoTokenizer

    model = AutoModelForSequenceClassification.from_pretrained(folder).eval()
    tokenizer = AutoTokenizer.from_pretrained(folder)
    pairs = tokenizer([query] * len(texts), texts, padding=True, truncation=True)
    if model.config.type_vocab_size == 1:
        pairs.pop("token_type_ids", None)
    with torch.no_grad():
        return model(**pairs.convert_to_tensors("pt")).logits[:, 0]


def test_scores_are_those_of_transformers(csi):
    expected = logits("cross-encoder/ms-marco-MiniLM-L6-v2", QUERY, TEXTS).tolist()
    assert csi.rerank("reranker", QUERY, TEXTS) == pytest.approx(expected, abs=1e-3)
    assert csi.rerank("reranker", QUERY, []) == []


def test_a_long_text_is_scored_by_its_best_window_and_all_of_a_long_query_counts(csi):
    filler = "Puffins nest on the cliffs. " * 70
    without, with_answer = csi.rerank("reranker", QUERY, [filler, filler + TEXTS[0]])
    assert with_answer > without + 3
    other, asked = (csi.rerank("reranker", filler + q, TEXTS[:1]) for q in ("Is it cold?", QUERY))
    assert asked != other


def test_a_checkpoint_that_names_no_activation_gets_a_sigmoid(tmp_path):
    import torch
    from transformers import AutoTokenizer, RobertaConfig, RobertaForSequenceClassification

    tokenizer = AutoTokenizer.from_pretrained(hub_folder("sentence-transformers/all-MiniLM-L6-v2"))
    tokenizer.model_max_length = 63
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    config = RobertaConfig(
        vocab_size=len(tokenizer),
        num_hidden_layers=1,
        num_labels=1,
        max_position_embeddings=64,
        pad_token_id=0,
        type_vocab_size=1,
        initializer_range=0.5,
        **sizes,
    )
    torch.manual_seed(0)
    RobertaForSequenceClassification(config).save_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)
    settings = Settings(models={"tiny": str(tmp_path)}, data_dir=tmp_path)
    with EmbeddedHost.open(settings) as host, host.csi() as csi:
        expected = logits(tmp_path, QUERY, TEXTS).sigmoid().tolist()
        assert csi.rerank("tiny", QUERY, TEXTS) == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize(
    ("model", "query", "cause"),
    [
        pytest.param("reranker", "a " * 20_000, "query has 40,000 characters", id="huge"),
        ("reranker", " ", "query is empty"),
        ("embedding", "a", "cannot rerank. It is an embedding"),
    ],
)
def test_a_bad_request_names_its_cause(csi, model, query, cause):
    with pytest.raises(CsiError, match=cause):
        csi.rerank(model, query, ["a"])
