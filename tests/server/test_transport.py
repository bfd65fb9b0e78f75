import json

from hypothesis import example, given, settings
from hypothesis import strategies as st

from mmcore.server.transport import _parse_json

WORDS = ["NaN", "Infinity", "null", '"a"', "\\ud83d", "\\ude00", "\\u0000", "9" * 30, "e999", "1"]
WORDS += [*'0-+.e"\\,:[]{} \n\té\ufeff']


def outcome(parse, raw):
    try:
        return repr(parse(raw))
    except ValueError as error:
        return str(error)


@settings(max_examples=1000, derandomize=True, deadline=None)
@given(
    st.sampled_from(["%s", '"%s"', '{"a": 0, "a": %s}']),
    st.lists(st.sampled_from(WORDS), max_size=5).map("".join) | st.floats().map(json.dumps),
)
@example("%s", "[" * 300 + "]" * 300)
@example("%s", "9" * 5000)
@example("%s", "-0")
def test_a_body_is_read_as_the_standard_library_reads_it(frame, text):
    raw = (frame % text).encode()

    assert outcome(_parse_json, raw) == outcome(json.loads, raw)
