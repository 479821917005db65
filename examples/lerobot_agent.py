"""From a LeRobot dataset to a control loop. Requires `pip install ".[lerobot]"`. This has not run on hardware."""

import time
from pathlib import Path

import numpy as np
import tyro

from imwm_agents import IMWMAgent, validate
from imwm_agents.data import open_demonstrations


class ReplayedRobot:
    """Replays recorded observations, and ignores the actions. Replace the two methods by your robot's."""

    def __init__(self, observations: dict[str, np.ndarray]) -> None:
        self._observations = observations
        self._step = 0

    def read_observation(self) -> dict[str, np.ndarray]:
        """RGB uint8 images and state vectors, under the agent's keys and in the dataset's units."""
        return {key: values[self._step] for key, values in self._observations.items()}

    def send_action(self, action: np.ndarray) -> None:
        self._step += 1


def run_control_loop(
    agent: IMWMAgent, robot: ReplayedRobot, goal: dict[str, np.ndarray], step_count: int, steps_per_second: float
) -> list[float]:
    """Return the seconds that each `predict` call took."""
    state = None
    durations = []
    deadline = time.perf_counter()
    for step in range(step_count):
        observation = robot.read_observation() | goal
        start_time = time.perf_counter()
        action, state = agent.predict(observation, state, episode_start=step == 0)
        durations.append(time.perf_counter() - start_time)
        robot.send_action(action)
        deadline += 1 / steps_per_second
        time.sleep(max(deadline - time.perf_counter(), 0))
    return durations


def main(dataset: str, /, steps: int | None = None, output_directory: Path = Path("runs/lerobot")) -> None:
    """:param dataset: a directory, or hf://user/name."""
    output_directory = output_directory.expanduser()
    with open_demonstrations(dataset) as demos:
        output_directory.mkdir(parents=True)  # raises instead of overwriting an earlier run
        agent = IMWMAgent(None, demos, planner="fast")  # every camera, and the robot's own state
        agent.learn(steps, progress_bar=True).save(output_directory / "agent.zip")
        for name, error in validate(agent, demos).last_action_errors.items():
            print(f"{name}: {error}")
        observations = demos.select_inputs(agent.observation_keys[1:]).get_episode(-1).observations
        steps_per_second = demos.steps_per_second or 30

    # A goal needs only the first camera's image. Add desired_KEY for any other input whose goal you know.
    step_count = len(observations["observation"]) // 2
    goal = {"desired_goal": observations["observation"][step_count]}
    durations = run_control_loop(agent, ReplayedRobot(observations), goal, step_count, steps_per_second)
    print(f"{len(durations)} steps; the slowest predict took {1000 * max(durations):.0f} ms")


if __name__ == "__main__":
    tyro.cli(main)
