"""What `imwm train` prints about the inputs and the settings that it chose."""

from stable_baselines3.common.callbacks import BaseCallback

from imwm_agents.agent import IMWMAgent
from imwm_agents.data import Demonstrations
from imwm_agents.models import Networks
from imwm_agents.models.encoders.predictive import PredictiveEncoder
from imwm_envs.spaces import FRAME_KEY


class TrainingSummary(BaseCallback):
    """:param demos: None if the agent collects its own."""

    model: IMWMAgent

    def __init__(self, demos: Demonstrations | None) -> None:
        super().__init__()
        self._demos = demos

    def _on_training_start(self) -> None:
        policy = self.model.policy
        record = policy.metadata.training[-1]
        lines = [*_describe_inputs(policy.networks, self._demos), _describe_actions(policy.networks)]
        held_out = (
            "" if self._demos is None else f", of which the last {len(self._demos.split_episodes()[1])} are held out"
        )
        lines.append(f"Episodes: {record.episodes:,}{held_out}")
        lines.append(f"Gradient steps: {', '.join(f'{name} {count:,}' for name, count in record.steps.items())}")
        print(*lines, sep="\n")

    def _on_step(self) -> bool:
        return True

    def _on_training_end(self) -> None:
        record = self.model.policy.metadata.training[-1]
        for name, step_count in record.steps.items():
            if name in record.selected_steps:
                print(f"Early stopping: {name} keeps step {record.selected_steps[name]:,} of {step_count:,}")
        print(*_describe_setpoints(self.model.policy.networks), self.model.gate, sep="\n")


def _describe_inputs(networks: Networks, demos: Demonstrations | None) -> list[str]:
    shapes = {FRAME_KEY: networks.image_shape, **networks.input_shapes}
    lines = []
    for key, encoder in networks.get_encoders().items():
        source = f" (the dataset's {demos.frame_name!r})" if demos and key == FRAME_KEY != demos.frame_name else ""
        description = f"{shapes[key][0]} values"
        if len(shapes[key]) > 1:
            objective = "predict the robot's motion" if isinstance(encoder, PredictiveEncoder) else "detect objects"
            description = f"{' x '.join(map(str, shapes[key]))} images, encoder trained to {objective}"
        lines.append(f"Input {key!r}{source}: {description}")
    if demos is not None and (unused_keys := [key for key in demos.inputs if key not in shapes]):
        lines.append(f"Unused inputs, which --observation-keys can add: {', '.join(map(repr, unused_keys))}")
    return lines


def _describe_actions(networks: Networks) -> str:
    config = networks.config
    low, high = networks.action_bounds
    constant_count = int((low == high).sum())
    constants = f", {constant_count} of them constant" if constant_count else ""
    kind = (
        "absolute targets, planned as increments from the robot's state"
        if networks.setpoints
        else "planned as they are"
    )
    return f"Actions: {len(low)} values{constants}; {kind}; {config.horizon} blocks of {config.block_length} steps"


def _describe_setpoints(networks: Networks) -> list[str]:
    """The action coordinates whose first value is not simply the state coordinate that they follow."""
    model = networks.setpoints
    if model is None:
        return []
    lines = []
    for index, (weights, bias) in enumerate(zip(model.state_weight.T, model.state_bias.tolist(), strict=True)):
        state_index = int(weights.abs().argmax())
        weight = weights[state_index].item()
        if not weight and model.encoder.scale[index]:
            lines.append(f"Action {index} follows no state coordinate, and starts each episode at {bias:.4g}")
        elif weight and (weight, bias) != (1, 0):
            lines.append(f"Action {index} starts each episode at {weight:.4g} * state[{state_index}] {bias:+.4g}")
    return lines
