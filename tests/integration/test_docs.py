"""The code blocks and the links of the README, the changelog and every page in docs/.

A page's `python` blocks run in order in one namespace, which the page's entry in `PAGE_CHECKS` then checks. A page
without an entry must contain its own `assert`. A `py` block is a fragment: only its imports run.
"""

import ast
import functools
import inspect
import re
import shlex
from dataclasses import fields

import pytest
from helpers import REPOSITORY_ROOT

import imwm_agents
import imwm_envs
from imwm_agents import IMWMAgent, ModelConfig, Result, collect, evaluate, validate
from imwm_agents.cli import COMMANDS, main
from imwm_agents.data import open_demonstrations
from imwm_agents.models.config import MAX_SIZES

PAGES = {
    path.relative_to(REPOSITORY_ROOT).as_posix(): path.read_text(encoding="utf-8")
    for path in sorted([*REPOSITORY_ROOT.glob("*.md"), *REPOSITORY_ROOT.glob("docs/**/*.md")])
}
FLAG_PATTERN = r"(?<![\w-])--(?!no-|help)[a-z][a-z-]*"


def find_blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", PAGES[page], re.DOTALL | re.MULTILINE)


def find_commands(page):
    """The arguments of each `imwm` command in the page's `sh` blocks."""
    script = "\n".join(find_blocks(page, "sh")).replace("\\\n", " ")
    commands = []
    for line in script.splitlines():
        for command in re.split(r"&&|;", line.partition(" #")[0]):
            if match := re.match(r"\s*(?:uv run |torchrun .* )?imwm (.*)", command):
                commands.append(match[1].strip())
    return commands


def remove_code_blocks(text):
    return re.sub(r"^```.*?^```", "", text, flags=re.DOTALL | re.MULTILINE)


def find_relative_links(page):
    targets = re.findall(r"\]\(([^)\s]+)\)", remove_code_blocks(PAGES[page]))
    return [target for target in targets if "://" not in target]


def find_anchors(path):
    """The anchors that GitHub derives from the headings of a Markdown file."""
    headings = re.findall(r"^#+ (.*)", remove_code_blocks(path.read_text(encoding="utf-8")), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def is_link_valid(page, link):
    relative_path, _, anchor = link.partition("#")
    page_path = REPOSITORY_ROOT / page
    path = page_path.parent / relative_path if relative_path else page_path
    return path.exists() and (not anchor or anchor in find_anchors(path))


def describe_parameters(function):
    parameters = inspect.signature(function).parameters.values()
    return [(parameter.name, parameter.kind, parameter.default) for parameter in parameters if parameter.name[0] != "_"]


def check_readme(namespace):
    assert namespace["terminated"]
    assert namespace["info"]["is_success"]


def check_environments(namespace):
    observation, _ = namespace["env"].reset(seed=0)
    assert observation["desired_goal"].shape == (64, 64, 3)


def check_evaluation(namespace):
    assert Result.load("fast.json") == namespace["fast"]
    assert namespace["fast"].success.count >= 18
    assert namespace["difference"].low > 0


def check_trained_agent(namespace):
    agent = namespace["agent"]
    record = agent.policy.metadata.training[-1]
    assert record.steps_done == sum(record.steps.values()) > 0
    action, _ = agent.predict(agent.observation_space.sample())
    assert agent.action_space.contains(action)


PAGE_CHECKS = {
    "README.md": check_readme,
    "docs/environments.md": check_environments,
    "docs/evaluation.md": check_evaluation,
    "docs/lewm.md": check_trained_agent,
    "docs/own-task.md": check_trained_agent,
}


@pytest.mark.slow
@pytest.mark.parametrize("page", sorted({*PAGE_CHECKS, *(page for page in PAGES if find_blocks(page, "python"))}))
def test_docs_python_blocks_run(page, in_tmp_path):
    source = "\n".join(find_blocks(page, "python"))
    namespace = {"__name__": "__main__"}
    exec(compile(source, page, "exec"), namespace)
    if page in PAGE_CHECKS:
        PAGE_CHECKS[page](namespace)
    else:
        assert re.search(r"^\s*assert ", source, re.MULTILINE), f"Add {page} to PAGE_CHECKS, or an assert to it."


@pytest.mark.parametrize("page", [page for page in PAGES if find_blocks(page, "py")])
def test_docs_fragments_parse_and_import_existing_names(page):
    module = ast.parse("\n".join(find_blocks(page, "py")))
    module.body = [node for node in module.body if isinstance(node, ast.Import | ast.ImportFrom)]
    exec(compile(module, page, "exec"), {})


@pytest.mark.parametrize("command", sorted({command for page in PAGES for command in find_commands(page)}))
def test_docs_command_parses(command, monkeypatch):
    arguments = shlex.split(command)
    calls = []
    record_call = functools.wraps(COMMANDS[arguments[0]])(lambda *args, **kwargs: calls.append(kwargs))
    monkeypatch.setitem(COMMANDS, arguments[0], record_call)
    main(arguments)
    assert len(calls) == 1


def test_docs_show_every_command():
    assert {command.split()[0] for command in find_commands("docs/cli.md")} == set(COMMANDS)


def test_cli_reference_lists_exactly_the_flags(capsys):
    for name in COMMANDS:
        with pytest.raises(SystemExit, match="0"):
            main([name, "--help"])
    actual = set(re.findall(FLAG_PATTERN, capsys.readouterr().out))
    assert actual == set(re.findall(FLAG_PATTERN, PAGES["docs/cli.md"]))


@pytest.mark.parametrize("page", PAGES)
def test_docs_relative_links_and_anchors_resolve(page):
    assert [link for link in find_relative_links(page) if not is_link_valid(page, link)] == []


def test_readme_table_links_every_page():
    linked_pages = re.findall(r"^\| \[.*?\]\((.*?)\)", PAGES["README.md"], re.MULTILINE)
    assert {*linked_pages, "README.md"} == set(PAGES)


@pytest.mark.parametrize("package", [imwm_agents, imwm_envs])
def test_api_reference_lists_every_exported_name(package):
    assert [name for name in package.__all__ if f"`{name}`" not in PAGES["docs/api.md"]] == []


def test_api_reference_signatures_match_source():
    namespace = {name: getattr(imwm_agents, name) for name in ("ModelConfig", "TrainingConfig", "Result")}
    exec("\n".join(find_blocks("docs/api.md", "py")), namespace)
    for function in (collect, evaluate, validate, open_demonstrations, imwm_envs.reached_by):
        assert describe_parameters(namespace[function.__name__]) == describe_parameters(function)
    for name in ("__init__", "load", "learn", "predict"):
        documented_method = getattr(namespace["IMWMAgent"], name)
        assert describe_parameters(documented_method) == describe_parameters(getattr(IMWMAgent, name))


@pytest.mark.parametrize("field", fields(ModelConfig), ids=lambda field: field.name)
def test_api_reference_states_model_config_default_and_maximum(field):
    default, maximum = re.search(rf"^\| `{field.name}` \|(.*?)\|(.*?)\|", PAGES["docs/api.md"], re.MULTILINE).groups()
    assert ast.literal_eval(default.strip("` ")) == field.default
    assert maximum.strip().replace(",", "") == str(MAX_SIZES.get(field.name, ""))
