"""The paper's results, which the report shows beside the measured ones. None means that the paper has no value."""

from typing import Any


def _index_by_task(*values: Any) -> dict[str, Any]:
    return dict(zip(("tworoom", "reacher", "pusht", "cube"), values, strict=True))


# Table 2
IMWM = _index_by_task("99.2 ± 1.0", "83.8 ± 5.7", "92.7 ± 3.4", "94.7 ± 1.9")
BASELINE = _index_by_task("87.7 ± 4.7", "83.2 ± 4.1", "89.8 ± 4.8", "66.2 ± 5.7")
DIFFERENCE = _index_by_task(
    "+11.5 [+8.8, +14.5], 12/0/0",
    "+0.7 [-2.7, +3.8], 7/1/4",
    "+2.8 [+0.8, +4.7], 8/1/3",
    "+28.5 [+25.3, +31.3], 12/0/0",
)
# Tables 3 and 4
SUCCESS = {
    "Retrieval off, intuition only": _index_by_task(96.2, 63.0, 54.2, 73.5),
    "Retrieval off, world model only": _index_by_task(87.7, 83.2, 89.8, 66.2),
    "Retrieval off, the gate's weights": _index_by_task(98.8, 83.2, 92.3, 76.8),
    "Retrieval on, intuition only": _index_by_task(98.3, 53.2, 60.0, 83.8),
    "Retrieval on, world model only": _index_by_task(98.2, 64.8, 91.5, 88.3),
    "Always the trusted hybrid": _index_by_task(99.0, 74.3, 92.7, 94.7),
    "Always intuition-dominant": _index_by_task(99.2, 65.5, 71.7, 91.5),
    "Always the fallback": _index_by_task(87.7, 83.2, 89.8, 66.2),
    "IMWM, by the gate": _index_by_task(99.2, 83.8, 92.7, 94.7),
}
# Tables 11 and 8
GATE = {
    "r_inv": _index_by_task("+0.09 to +0.18", "-0.05 to +0.01", "+0.88 to +1.13", "+0.47 to +0.57"),
    "r_lag": _index_by_task("-0.08 to -0.01", "-0.07 to -0.01", "+0.79 to +0.83", "+0.62 to +0.64"),
    "Minimum margin of r_inv": _index_by_task(0.043, 0.038, 0.833, 0.424),
    "Minimum margin of r_lag": _index_by_task(0.314, 0.311, 0.489, 0.316),
    "Recipe": _index_by_task("intuition-dominant", "forward-only fallback", "trusted hybrid", "trusted hybrid"),
}
# Table 13: the baseline → IMWM, by task, samples and iterations
BUDGET = {
    ("tworoom", 300, 15): "94 → 100",
    ("tworoom", 300, 30): "90 → 100",
    ("tworoom", 300, 60): "90 → 100",
    ("cube", 300, 15): "70 → 94",
    ("cube", 300, 30): "66 → 92",
    ("cube", 300, 60): "68 → 96",
}
# Table 5, by the maximum rank
RANK = {
    1: _index_by_task(94, None, 84, 95),
    2: _index_by_task(96, None, 92, 97),
    5: _index_by_task(100, None, 97, 98),
    20: _index_by_task(100, None, 100, 100),
}
# Table 7, by horizon
RECIPROCAL_RANK = {
    1: _index_by_task(None, None, 0.010, 0.018),
    2: _index_by_task(None, None, 0.031, 0.070),
    3: _index_by_task(None, None, 0.106, 0.281),
    4: _index_by_task(None, None, 0.416, 0.506),
    5: _index_by_task(None, None, 0.856, 0.918),
}
# Table 1 and appendix G.5
ORACLE = {
    "Oracle dynamics": _index_by_task(85.5, None, None, 76.8),
    "World model only": _index_by_task(87.7, None, None, 66.2),
    "IMWM": _index_by_task(99.2, None, None, 94.7),
    "Failures in which no candidate reached the goal": _index_by_task("86 of 87", None, None, "127 of 139"),
    "Replans in which one did": _index_by_task("85.2%", None, None, "77.0%"),
    "Of those, it ranked first": _index_by_task("99.6%", "100%", None, "95.6%"),
}


def format_with_paper_value(value: Any, paper_value: Any) -> str:
    return str(value) if paper_value is None else f"{value} (*paper* {paper_value})"


def add_paper_values(column: dict[str, Any], paper_table: dict[str, dict[str, Any]], task: str) -> dict[str, str]:
    """Format a task's column, with the paper's value in each row that `paper_table` also has."""
    return {
        label: format_with_paper_value(value, paper_table.get(label, {}).get(task)) for label, value in column.items()
    }
