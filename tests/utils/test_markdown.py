from imwm_agents.utils.markdown import format_code_span, format_table


def test_format_code_span_neutralizes_markup():
    assert format_code_span("a`b\n# c") == "`` a`b # c ``"


def test_format_table_escapes_cells():
    assert format_table(["a"], [["<b>|\n*"]]).splitlines() == ["| a |", "| --- |", r"| \<b\>\| \* |"]
