"""Reading a LeWM checkpoint. Its config is only data: no class that it names is imported."""

import json
import pickle
import re
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from imwm_agents.models.lewm.config import LeWMConfig

CONFIG_NAME = "config.json"
MAX_CONFIG_BYTES = 2**20

UPSTREAM_MODULE = "stable_worldmodel.wm.lewm"
# The accepted values of `_target_`: stable-worldmodel's, then le-wm's.
MODEL_TARGETS = (f"{UPSTREAM_MODULE}.LeWM", f"{UPSTREAM_MODULE}.lewm.LeWM", "jepa.JEPA")
MLP_TARGETS = (f"{UPSTREAM_MODULE}.module.MLP", "module.MLP")
SUBMODULE_TARGETS = {
    "encoder": ("stable_pretraining.backbone.utils.vit_hf",),
    "predictor": (f"{UPSTREAM_MODULE}.module.Predictor", "module.ARPredictor"),
    "action_encoder": (f"{UPSTREAM_MODULE}.module.Embedder", "module.Embedder"),
    "projector": MLP_TARGETS,
    "pred_proj": MLP_TARGETS,
}
NORM_TARGETS = {"torch.nn.BatchNorm1d": "batch", "torch.nn.LayerNorm": "layer", None: "none"}

VIT_FIELDS = ("hidden_size", "num_hidden_layers", "num_attention_heads")
VIT_PRESETS = {"tiny": (192, 12, 3), "small": (384, 12, 6), "base": (768, 12, 12), "large": (1024, 24, 16)}
SUPPORTED_VIT_FIELDS = {
    *VIT_FIELDS,
    *("_target_", "size", "patch_size", "image_size", "intermediate_size", "pretrained", "use_mask_token"),
}
INTEGER_FIELDS = {*VIT_FIELDS, "patch_size", "image_size", "num_frames", "input_dim", "depth", "heads", "dim_head"}
ACTION_INPUT_WEIGHT = "predictor.actions.0.weight"

_VIT_LAYER = r"encoder\.(?:encoder\.layer|layers)\.(\d+)\."
_PREDICTOR_LAYER = r"predictor\.transformer\.layers\.(\d+)\."
# A key's prefix in the file, as transformers 4 or 5 spells it, and its replacement.
KEY_RENAMES = {
    r"encoder\.embeddings\.cls_token": "encoder.cls_token",
    r"encoder\.embeddings\.position_embeddings": "encoder.position_embedding",
    r"encoder\.embeddings\.patch_embeddings\.projection": "encoder.patches",
    r"encoder\.layernorm": "encoder.norm",
    _VIT_LAYER + r"attention\.(?:attention\.query|q_proj)": r"encoder.layers.\1.query",
    _VIT_LAYER + r"attention\.(?:attention\.key|k_proj)": r"encoder.layers.\1.key",
    _VIT_LAYER + r"attention\.(?:attention\.value|v_proj)": r"encoder.layers.\1.value",
    _VIT_LAYER + r"attention\.(?:output\.dense|o_proj)": r"encoder.layers.\1.out",
    _VIT_LAYER + r"(?:intermediate\.dense|mlp\.fc1)": r"encoder.layers.\1.up",
    _VIT_LAYER + r"(?:output\.dense|mlp\.fc2)": r"encoder.layers.\1.down",
    _VIT_LAYER + "layernorm_before": r"encoder.layers.\1.attention_norm",
    _VIT_LAYER + "layernorm_after": r"encoder.layers.\1.mlp_norm",
    r"projector\.net": "projector",
    r"pred_proj\.net": "predictor_projector",
    r"action_encoder\.patch_embed": "predictor.actions.0",
    r"action_encoder\.embed\.0": "predictor.actions.1",
    r"action_encoder\.embed\.2": "predictor.actions.3",
    r"predictor\.pos_embedding": "predictor.position_embedding",
    r"predictor\.transformer\.norm": "predictor.norm",
    r"predictor\.transformer\.input_proj": "predictor.input_projection",
    r"predictor\.transformer\.cond_proj": "predictor.condition_projection",
    r"predictor\.transformer\.output_proj": "predictor.output_projection",
    _PREDICTOR_LAYER + r"attn\.norm": r"predictor.layers.\1.attention_norm",
    _PREDICTOR_LAYER + r"attn\.to_qkv": r"predictor.layers.\1.qkv",
    _PREDICTOR_LAYER + r"attn\.to_out\.0": r"predictor.layers.\1.out",
    _PREDICTOR_LAYER + r"mlp\.net\.0": r"predictor.layers.\1.mlp_norm",
    _PREDICTOR_LAYER + r"mlp\.net\.1": r"predictor.layers.\1.up",
    _PREDICTOR_LAYER + r"mlp\.net\.4": r"predictor.layers.\1.down",
    _PREDICTOR_LAYER + r"adaLN_modulation\.1": r"predictor.layers.\1.modulation",
}


class LeWMCheckpoint(NamedTuple):
    config: LeWMConfig
    image_shape: tuple[int, int, int]
    block_size: int
    """The number of elements in one action block."""
    weights: dict[str, Tensor]
    """The state dict, with `LeWM`'s keys."""


def read_checkpoint(weights_path: Path) -> LeWMCheckpoint:
    """Read a state dict and the config.json in its directory, and check that they agree."""
    config_path = weights_path.with_name(CONFIG_NAME)
    upstream_config = _read_config(config_path)
    weights = _read_weights(weights_path)
    try:
        _validate_upstream_config(upstream_config)
        config = _infer_config(upstream_config, weights)
        block_size = weights[ACTION_INPUT_WEIGHT].shape[1]
        _validate_sizes(upstream_config, config, block_size)
        image_size = upstream_config["encoder"]["image_size"]
        patch_count = weights["encoder.position_embedding"].shape[1] - 1
        if image_size < 1 or (image_size // config.patch_size) ** 2 != patch_count:
            raise ValueError(f"encoder.image_size is {image_size}, but the weights are for {patch_count} patches")
    except KeyError as error:
        raise ValueError(f"{config_path} or {weights_path.name} lacks {error}.") from error
    except (TypeError, ValueError, AttributeError, IndexError) as error:
        raise ValueError(f"{config_path} is invalid for {weights_path.name}: {str(error).rstrip('.')}.") from error
    return LeWMCheckpoint(config, (image_size, image_size, 3), block_size, weights)


def _read_config(path: Path) -> Any:
    if not path.is_file():
        raise FileNotFoundError(f"{path} does not exist; expected the model's {CONFIG_NAME} beside its weights.")
    if (size := path.stat().st_size) > MAX_CONFIG_BYTES:
        raise ValueError(f"{path} has {size:,} bytes; expected at most {MAX_CONFIG_BYTES:,}.")
    try:
        return json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path} is not valid JSON: {error}") from error


def _read_weights(path: Path) -> dict[str, Tensor]:
    with path.open("rb") as file:
        try:
            state_dict = torch.load(file, map_location="cpu", weights_only=True)
        except (pickle.UnpicklingError, RuntimeError, EOFError, LookupError, UnicodeError, OSError) as error:
            raise ValueError(f"{path} is truncated or not only tensors; expected a plain state dict.") from error
    if not isinstance(state_dict, dict) or not all(isinstance(tensor, Tensor) for tensor in state_dict.values()):
        raise ValueError(f"{path} contains objects other than tensors; expected a plain state dict.")
    # A view with stride 0 can have any shape, at no cost in the file.
    element_count = sum(tensor.numel() for tensor in state_dict.values())
    if element_count > (size := path.stat().st_size):
        raise ValueError(f"{path} claims {element_count:,} weights in {size:,} bytes; expected dense tensors.")
    weights = {}
    for key, tensor in state_dict.items():
        name = _rename_key(str(key))
        if name is None:
            raise ValueError(f"{path} contains {key!r}, which is not a weight of LeWM.")
        if name in weights:
            raise ValueError(f"{path} contains {key!r} in both transformers spellings; expected one.")
        if not tensor.isfinite().all():
            raise ValueError(f"{key!r} in {path} is NaN or infinite; expected finite weights.")
        # Upstream, that layer is a convolution with kernel size 1.
        weights[name] = tensor.squeeze(-1) if name == ACTION_INPUT_WEIGHT and tensor.ndim == 3 else tensor
    return weights


def _rename_key(key: str) -> str | None:
    for pattern, replacement in KEY_RENAMES.items():
        name, match_count = re.subn(rf"^{pattern}(?=\.|$)", replacement, key)
        if match_count:
            return name
    return None


def _validate_upstream_config(upstream_config: dict[str, Any]) -> None:
    """Reject classes and settings that `LeWM` does not implement."""
    if upstream_config["_target_"] not in MODEL_TARGETS:
        raise ValueError(f"_target_ must be one of {MODEL_TARGETS}, got {upstream_config['_target_']!r}")
    for submodule, targets in SUBMODULE_TARGETS.items():
        fields = upstream_config[submodule]
        if fields["_target_"] not in targets:
            raise ValueError(f"{submodule}._target_ must be one of {targets}, got {fields['_target_']!r}")
        if "act_fn" in fields:
            raise ValueError(f"{submodule}.act_fn is not supported; expected the default, GELU")
    for submodule in ("encoder", "predictor", "action_encoder"):
        for name, value in upstream_config[submodule].items():
            if name in INTEGER_FIELDS and not isinstance(value, int):
                raise ValueError(f"{submodule}.{name} must be an integer, got {json.dumps(value)}")
    if unsupported := set(upstream_config["encoder"]) - SUPPORTED_VIT_FIELDS:
        raise ValueError(f"the encoder's settings {sorted(unsupported)} are not supported")


def _get_vit_fields(upstream_config: dict[str, Any]) -> dict[str, Any]:
    """The encoder's settings, with the defaults of its preset size."""
    fields = upstream_config["encoder"]
    preset = VIT_PRESETS.get(fields.get("size", "tiny"), ())
    return dict(zip(VIT_FIELDS, preset, strict=False)) | fields


def _get_projector_norm(upstream_config: dict[str, Any]) -> str:
    norm = upstream_config["projector"].get("norm_fn", {"_target_": "torch.nn.LayerNorm"}) or {"_target_": None}
    if norm["_target_"] not in NORM_TARGETS or set(norm) - {"_target_", "_partial_"}:
        raise ValueError(f"projector.norm_fn must be one of {list(NORM_TARGETS)} without arguments, got {norm}")
    return NORM_TARGETS[norm["_target_"]]


def _infer_config(upstream_config: dict[str, Any], weights: dict[str, Tensor]) -> LeWMConfig:
    """Take the sizes from the weights' shapes, and from `upstream_config` the settings that no shape shows."""

    def get_output_size(layer: str) -> int:
        return len(weights[f"{layer}.weight"])

    def count_layers(submodule: str) -> int:
        return len({name.split(".")[2] for name in weights if name.startswith(f"{submodule}.layers.")})

    predictor = upstream_config["predictor"]
    return LeWMConfig(
        patch_size=weights["encoder.patches.weight"].shape[-1],
        encoder_width=get_output_size("encoder.norm"),
        encoder_depth=count_layers("encoder"),
        encoder_heads=_get_vit_fields(upstream_config)["num_attention_heads"],
        encoder_mlp=get_output_size("encoder.layers.0.up"),
        latent_size=get_output_size("projector.3"),
        context=weights["predictor.position_embedding"].shape[1],
        predictor_width=get_output_size("predictor.norm"),
        predictor_depth=count_layers("predictor"),
        predictor_heads=predictor["heads"],
        predictor_head_size=get_output_size("predictor.layers.0.qkv") // max(3 * predictor["heads"], 1),
        predictor_mlp=get_output_size("predictor.layers.0.up"),
        predictor_output=weights["predictor_projector.0.weight"].shape[1],
        projector_mlp=get_output_size("projector.0"),
        projector_norm=_get_projector_norm(upstream_config),
        action_bottleneck=get_output_size("predictor.actions.0"),
        action_mlp=get_output_size("predictor.actions.1"),
        dropout=predictor.get("dropout", 0.0),
    )


def _validate_sizes(upstream_config: dict[str, Any], config: LeWMConfig, block_size: int) -> None:
    vit = _get_vit_fields(upstream_config)
    predictor = upstream_config["predictor"]
    for name, stated_size, actual_size in (
        ("encoder.hidden_size", vit["hidden_size"], config.encoder_width),
        ("encoder.num_hidden_layers", vit["num_hidden_layers"], config.encoder_depth),
        ("encoder.patch_size", vit["patch_size"], config.patch_size),
        ("predictor.depth", predictor["depth"], config.predictor_depth),
        ("predictor.dim_head", predictor.get("dim_head", 64), config.predictor_head_size),
        ("predictor.num_frames", predictor["num_frames"], config.context),
        ("action_encoder.input_dim", upstream_config["action_encoder"]["input_dim"], block_size),
    ):
        if stated_size != actual_size:
            raise ValueError(f"{name} is {stated_size}, but the weights have {actual_size}")
