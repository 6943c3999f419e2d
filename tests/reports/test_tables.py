from tcgl_jax.reports.tables import format_clock_time, format_csv, format_table

ROWS = [{"path": "=cmd|a;=1.mp4", "label": "@x\x1b[2J", "score": -0.5, "start": 3661.26}]


def test_format_csv_escapes_spreadsheet_formulas():
    _, line = format_csv(ROWS).split("\n")
    assert line == '"./=cmd|a;=1.mp4","\'@x\x1b[2J",-0.5,3661.26'


def test_format_table_escapes_control_characters():
    _, line = format_table(ROWS).split("\n")
    assert line.split() == ["=cmd|a;=1.mp4", r"@x\x1b[2J", "-0.500", "1:01:01.3"]


def test_format_clock_time_rounds_up_to_next_minute():
    assert format_clock_time(59.97) == "1:00.0"
