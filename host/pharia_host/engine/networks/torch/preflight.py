"""Tells from a config.json alone that a checkpoint cannot be served, and what to use instead."""

import json

from ...jobs import ModelSpec
from ..network import Config, Pretrained
from .layout import ARCHITECTURES

_INSTEAD = (
    "Use a GGUF file of the model (OWNER/REPO:QUANT) or its unquantised checkpoint, or serve it "
    "with vLLM and give the alias a `url`."
)


def supported_config(spec: ModelSpec) -> Config:
    """Importing transformers takes seconds, so it is asked only about what is not plain."""
    file = spec.folder / "config.json"
    if not file.is_file():
        raise ValueError("there is no config.json.")
    config: Config = json.loads(file.read_bytes())
    architecture = config.get("model_type")
    if architecture not in ARCHITECTURES:
        _check_architecture(spec, architecture)
    text = config.get("text_config") or {}
    if spec.kind != "encoder" and False in (config.get("is_causal"), text.get("is_causal")):
        raise ValueError(
            "its config has `is_causal: false`, so its tokens also attend to later ones, which a "
            "decoder does not compute. Serve it with vLLM and give the alias a `url`."
        )
    if quantisation := quantisation_of(config):
        _check_quantisation(quantisation)
    return config


def quantisation_of(config: Config) -> Config:
    own = config.get("quantization_config") or config.get("quantization")
    return own or (config.get("text_config") or {}).get("quantization_config") or {}


def quiet_transformers() -> Pretrained:
    import transformers

    library: Pretrained = transformers
    library.logging.set_verbosity_error()
    library.logging.disable_progress_bar()
    return library


def model_class(spec: ModelSpec, architecture: str | None) -> Pretrained:
    """The auto class of transformers that loads the checkpoint, or `None`."""
    from transformers.models.auto import modeling_auto as auto

    library = quiet_transformers()
    if spec.kind != "causal":
        return library.AutoModelForSequenceClassification if spec.scores else library.AutoModel
    if architecture in auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES:
        return library.AutoModelForCausalLM
    # Most models that also read images are known to transformers only as such.
    return library.AutoModelForImageTextToText if reads_images(architecture) else None


def reads_images(architecture: str | None) -> bool:
    from transformers.models.auto import modeling_auto as auto

    return architecture in auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES


def _check_architecture(spec: ModelSpec, architecture: str | None) -> None:
    import transformers

    library = f"transformers {transformers.__version__}"
    instead = "Use a GGUF file of the model (OWNER/REPO:QUANT), or a remote server behind a `url`."
    if architecture not in transformers.CONFIG_MAPPING:
        raise ValueError(
            f"{library} does not know its architecture '{architecture}', and code that comes "
            f"with a checkpoint is never run. {instead}"
        )
    if spec.kind == "causal" and model_class(spec, architecture) is None:
        raise ValueError(f"{library} has no language model for '{architecture}'. {instead}")


def _check_quantisation(quantisation: Config) -> None:
    from transformers.quantizers.auto import AUTO_QUANTIZER_MAPPING, AutoHfQuantizer

    method = quantisation.get("quant_method")
    if method is None and "group_size" in quantisation:
        raise ValueError(f"it is quantised for MLX, which torch cannot compute. {_INSTEAD}")
    if method == "mxfp4":  # It is widened as it is loaded, which takes no package.
        return
    # transformers would load the weights of a method that it does not know as if they were plain.
    if method and not any(known.startswith(method) for known in AUTO_QUANTIZER_MAPPING):
        raise ValueError(f"transformers does not know its quantisation '{method}'. {_INSTEAD}")
    try:
        quantiser = AutoHfQuantizer.from_config(quantisation, pre_quantized=True)
        quantiser.validate_environment(device_map=None, weights_only=True)
    except (ImportError, RuntimeError, ValueError) as error:
        cause = " ".join(str(error).split()).rstrip(".")
        raise ValueError(
            f"it is quantised with {str(method).upper()}, which cannot be loaded here ({cause}). "
            f"{_INSTEAD}"
        ) from None
