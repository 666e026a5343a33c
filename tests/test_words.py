from fnmatch import fnmatchcase

from hypothesis import example, given
from hypothesis import strategies as st

from tensorcheck.words import matches

TEXTS = st.text("ab.*?[]!|\\\n", max_size=5)


@given(TEXTS, st.lists(TEXTS, max_size=3))
@example("", [])
@example("a[0]", ["b", "a[0]"])
@example("ab", ["a", "b"])
def test_a_name_matches_a_glob_whole_or_as_it_is_written(name, globs):
    assert matches(name, *globs) == any(name == glob or fnmatchcase(name, glob) for glob in globs)
