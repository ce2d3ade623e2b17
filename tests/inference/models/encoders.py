"""Tiny embedders and rerankers, one for each setting of sentence-transformers.

`encoders.json` holds what that library computes for them. To write it anew, install the library
and run `python -m tests.inference.models.encoders`.
"""

import json
import tempfile
from pathlib import Path

import numpy as np

from tests.support.checkpoints import byte_tokenizer

EXPECTED = Path(__file__).with_suffix(".json")
QUERY, TEXTS = "Last boat?", ["The ferry leaves at 19:40.", " Puffins nest here.\n"]
TEMPLATE = (
    "{{ task }}{% for m in messages %}<s>{{ m.role }}: {{ m.content }}</s>{% endfor %}"
    "{% if add_generation_prompt %}<s>answer:{% endif %}"
)
IN_PARTS = TEMPLATE.replace("m.content", "m.content[0].text")
PROMPTS = {"prompts": {"query": "query: ", "document": "passage: ", "any": "text: "}}
DEFAULT = PROMPTS | {"default_prompt_name": "any"}


def messages(output, name, format):
    text = {"method": "forward", "method_output_name": output}
    return {
        "modality_config": {"text": text, "message": text | {"format": format}},
        "module_output_name": name,
        "processing_kwargs": {"chat_template": {"add_generation_prompt": True}},
    }


STATES = ("last_hidden_state", "token_embeddings")
EMBEDDERS = {
    "prompts": {"usage": DEFAULT, "text": {"do_lower_case": True}},
    "prompt-not-pooled": {"usage": DEFAULT, "pooling": {"include_prompt": False}},
    "first-after-prompt": {
        "usage": PROMPTS,
        "pooling": {"include_prompt": False, "pooling_mode": "cls"},
    },
    "residual": {"dense": [16, 8]},
    "truncated": {"usage": {"truncate_dim": 6}, "pooling": {"pooling_mode": "max"}},
    "unused-template": {"template": TEMPLATE},
    "template": {"template": TEMPLATE, "usage": PROMPTS, "text": messages(*STATES, "flat")},
    "template-in-parts": {"template": IN_PARTS, "text": messages(*STATES, "structured")},
}
SCORES = {"transformer_task": "sequence-classification"}
RERANKERS = {
    "reranker-prompt": {"usage": DEFAULT, "text": SCORES},
    "reranker-template": {
        "template": TEMPLATE,
        "usage": DEFAULT,
        "text": SCORES | messages("logits", "scores", "flat"),
    },
}


def write_encoder(folder, usage=(), text=(), pooling=(), dense=(), template=None):
    import torch
    import transformers
    from safetensors.torch import save_file
    from tokenizers.processors import TemplateProcessing

    def random(*shape):
        # Unlike torch's, this generator is the same in every version.
        return torch.tensor(0.4 * generator.standard_normal(shape), dtype=torch.float32)

    generator, scores = np.random.RandomState(0), "transformer_task" in text
    tokenizer = byte_tokenizer(["<s>", "</s>"])
    tokenizer.post_processor = TemplateProcessing(
        "<s> $A </s>", "<s> $A </s> $B </s>", [("<s>", 256), ("</s>", 257)]
    )
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, bos_token="<s>", pad_token="</s>", chat_template=template
    ).save_pretrained(folder)
    config = transformers.BertConfig(
        vocab_size=258,
        hidden_size=16,
        intermediate_size=16,
        num_hidden_layers=1,
        num_attention_heads=2,
        max_position_embeddings=128,
        type_vocab_size=1,
        num_labels=1,
    )
    model = (transformers.BertForSequenceClassification if scores else transformers.BertModel)(
        config
    )
    matrices = [(k, v.shape) for k, v in sorted(model.state_dict().items()) if v.ndim == 2]
    model.load_state_dict({name: random(*shape) for name, shape in matrices}, strict=False)
    model.save_pretrained(folder)

    kind = "CrossEncoder" if scores else "SentenceTransformer"
    files = {
        "config_sentence_transformers.json": {"model_type": kind, **dict(usage)},
        "sentence_bert_config.json": dict(text),
    }
    modules = {"": "Transformer"} if scores else {"": "Transformer", "pool": "Pooling"}
    files["pool/config.json"] = {"embedding_dimension": 16, "pooling_mode": "mean", **dict(pooling)}
    for size in dense:
        modules[name := f"to{size}"] = "Dense"
        files[f"{name}/config.json"] = {
            "in_features": 16,
            "out_features": size,
            "activation_function": "torch.nn.modules.activation.Tanh",
            "use_residual": True,
        }
        tensors = {"linear.weight": random(size, 16), "linear.bias": random(size)}
        tensors |= {"residual.weight": random(size, 16)} if size != 16 else {}
        (folder / name).mkdir()
        save_file(tensors, folder / name / "model.safetensors")
    files["modules.json"] = [
        {"name": path or "0", "path": path, "type": f"sentence_transformers.models.{kind}"}
        for path, kind in modules.items()
    ]
    for name, content in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(json.dumps(content))
    return folder


def main(root):
    from importlib import import_module

    library, found = import_module("sentence_transformers"), {}
    for name, settings in EMBEDDERS.items():
        model = library.SentenceTransformer(str(write_encoder(root / name, **settings)))
        ways = {
            "None": model.encode,
            "query": model.encode_query,
            "document": model.encode_document,
        }
        for kind, encode in ways.items():
            found[f"{name} {kind}"] = encode(TEXTS, normalize_embeddings=True)[:, :8]
    for name, settings in RERANKERS.items():
        model = library.CrossEncoder(str(write_encoder(root / name, **settings)))
        found[name] = model.predict([(QUERY, text) for text in TEXTS])
    lines = [f'"version": "{library.__version__}"']
    lines += [f'"{key}": {rows.astype(float).round(5).tolist()}' for key, rows in found.items()]
    EXPECTED.write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as root:
        main(Path(root))
