"""A Hypothesis strategy for every kind of value that a database holds."""

from datetime import timedelta

from hypothesis import strategies as st

from sandroom import Interval

TEXT = st.text(st.characters(exclude_categories=["Cs"], exclude_characters="\0"))
UNFOLDED = [s.map(lambda value: value.replace(fold=0)) for s in (st.times(), st.datetimes())]
SCALARS = [
    *(st.booleans(), st.integers(), st.floats(), TEXT, st.binary(), st.uuids(), st.dates()),
    *(*UNFOLDED, st.decimals(places=3, allow_nan=False, allow_infinity=False)),
    st.timedeltas(timedelta(days=-(10**8)), timedelta(days=10**8)),
    st.builds(Interval, st.integers(1, 10**6), *[st.integers(-(10**9), 10**9)] * 2),
]
VALUES = st.one_of(*SCALARS, *(st.lists(st.none() | s, min_size=1, max_size=4) for s in SCALARS))
