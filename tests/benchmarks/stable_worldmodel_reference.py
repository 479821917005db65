"""stable-worldmodel 0.1.1's LeWM and environments, for the tests and the benchmark.

The functions import that library when they are called, because the import takes seconds.
"""

import json
import re

import gymnasium as gym
import numpy as np
import torch

UPSTREAM_MODULE = "stable_worldmodel.wm.lewm"
TRANSFORMERS_4_KEYS = {
    r"encoder\.layers\.": "encoder.encoder.layer.",
    r"attention\.q_proj": "attention.attention.query",
    r"attention\.k_proj": "attention.attention.key",
    r"attention\.v_proj": "attention.attention.value",
    r"attention\.o_proj": "attention.output.dense",
    r"mlp\.fc1": "intermediate.dense",
    r"mlp\.fc2": "output.dense",
}
ENV_ARGUMENTS = {
    "tworoom": {"id": "swm/TwoRoom-v1"},
    "pusht": {"id": "swm/PushT-v1"},
    "reacher": {"id": "swm/ReacherDMControl-v0", "task": "qpos_match"},
    "cube": {"id": "swm/OGBCube-v0", "visualize_info": False, "terminate_at_goal": True},
}
STATE_SIZES = {"tworoom": 2, "pusht": 7}  # of the tasks without MuJoCo


def released_config(block_size=10):
    """The released models' config.json. Its key order matters to a test that hashes it."""
    norm = {"_target_": "torch.nn.BatchNorm1d", "_partial_": True}
    mlp = {
        "_target_": f"{UPSTREAM_MODULE}.module.MLP",
        "input_dim": 192,
        "output_dim": 192,
        "hidden_dim": 2048,
        "norm_fn": norm,
    }
    encoder = {"size": "tiny", "patch_size": 14, "image_size": 224, "pretrained": False, "use_mask_token": False}
    predictor = {"num_frames": 3, "input_dim": 192, "hidden_dim": 192, "output_dim": 192, "depth": 6, "heads": 16}
    predictor |= {"mlp_dim": 2048, "dim_head": 64, "dropout": 0.1, "emb_dropout": 0.0}
    return {
        "_target_": f"{UPSTREAM_MODULE}.LeWM",
        "encoder": {"_target_": "stable_pretraining.backbone.utils.vit_hf", **encoder},
        "predictor": {"_target_": f"{UPSTREAM_MODULE}.module.Predictor", **predictor},
        "action_encoder": {"_target_": f"{UPSTREAM_MODULE}.module.Embedder", "input_dim": block_size, "emb_dim": 192},
        "projector": dict(mlp),
        "pred_proj": dict(mlp),
    }


def small_config(image_size=224, block_size=10):
    """Small sizes that all differ, so that a test fails if two are confused."""
    config = released_config(block_size)
    config["encoder"] |= {"hidden_size": 24, "num_hidden_layers": 1, "num_attention_heads": 2}
    config["encoder"] |= {"patch_size": 32, "image_size": image_size}
    config["predictor"] |= {"num_frames": 2, "input_dim": 12, "hidden_dim": 20, "output_dim": 28, "depth": 2}
    config["predictor"] |= {"heads": 3, "dim_head": 6, "mlp_dim": 40}
    config["action_encoder"]["emb_dim"] = 12
    config["projector"] |= {"input_dim": 24, "output_dim": 12, "hidden_dim": 36}
    config["pred_proj"] |= {"input_dim": 28, "output_dim": 12, "hidden_dim": 36}
    return config


@torch.no_grad()
def random_lewm(config):
    """Build upstream's LeWM. Every weight and statistic is perturbed, since zeros and ones would hide errors."""
    from stable_worldmodel.wm.lewm import LeWM, module
    from transformers import ViTConfig, ViTModel

    def get_arguments(submodule):
        return {key: value for key, value in config[submodule].items() if key not in ("_target_", "norm_fn")}

    vit = {"hidden_size": 192, "num_hidden_layers": 12, "num_attention_heads": 3} | get_arguments("encoder")
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        model = LeWM(
            ViTModel(ViTConfig(intermediate_size=4 * vit["hidden_size"], **vit), add_pooling_layer=False),
            module.Predictor(**get_arguments("predictor")),
            module.Embedder(**get_arguments("action_encoder")),
            module.MLP(**get_arguments("projector"), norm_fn=torch.nn.BatchNorm1d),
            module.MLP(**get_arguments("pred_proj"), norm_fn=torch.nn.BatchNorm1d),
        )
        for name, tensor in model.state_dict().items():
            if name.endswith("running_var"):
                tensor.uniform_(0.5, 1.5)
            elif tensor.is_floating_point():
                tensor.add_(torch.randn_like(tensor), alpha=0.1 if tensor.ndim == 1 or "adaLN" in name else 0.03)
    return model.eval()


def save_lewm(directory, config, model, old_spelling=False):
    """Write config.json and weights.pt, with transformers 4's keys if `old_spelling`, and return `directory`."""
    weights = model.state_dict()
    if old_spelling:
        for pattern, replacement in TRANSFORMERS_4_KEYS.items():
            weights = {re.sub(pattern, replacement, key): tensor for key, tensor in weights.items()}
    directory.mkdir(exist_ok=True)
    (directory / "config.json").write_text(json.dumps(config, indent=4) + "\n")
    torch.save(weights, directory / "weights.pt")
    return directory


def normalize_images(images):
    """uint8 (..., height, width, 3) to the input of upstream's model, as its policy converts them."""
    mean = torch.tensor([0.485, 0.456, 0.406], device=images.device)
    std = torch.tensor([0.229, 0.224, 0.225], device=images.device)
    return ((images / 255 - mean) / std).movedim(-1, -3)


def compute_costs(model, frames, goals, candidates):
    """Upstream's costs (B, S) from frames (B, T, ...), of which the first T - 1 are history, and goals (B, ...)."""
    costs = []
    for context, goal, chunks in zip(frames, goals, candidates, strict=True):
        info = {"pixels": normalize_images(context), "goal": normalize_images(goal[None]), "action": chunks[0, :1]}
        expanded_info = {key: value.expand(1, len(chunks), *value.shape) for key, value in info.items()}
        costs.append(model.get_cost(expanded_info, chunks[None]))
    return torch.cat(costs)


class Environment:
    """stable-worldmodel's environment for a task, with imwm's state layout."""

    def __init__(self, task):
        import stable_worldmodel  # noqa: F401  # registers the environments

        self.task = task
        self.env = gym.make(**ENV_ARGUMENTS[task], disable_env_checker=True).unwrapped

    def reset(self, state):
        self.env.reset(seed=0, options={"state": state})
        return self.state

    def step(self, action):
        self.env.step(action)
        return self.state

    def render(self):
        return self.env.render()

    @property
    def state(self):
        if self.task in STATE_SIZES:
            return np.array(self.env._get_obs().tolist())[: STATE_SIZES[self.task]]
        data = self.env.data if self.task == "cube" else self.env.dmc_env.physics.data
        return np.concatenate([data.qpos, data.qvel])
