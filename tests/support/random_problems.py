"""Random `Problem`s. They are apart, so that the GPU tests need no hypothesis."""

from attention_problems import Problem
from hypothesis import strategies as st


@st.composite
def problems(draw, longest):
    keys = draw(st.integers(1, longest) | st.integers(longest // 2, longest))
    return Problem(
        batch=draw(st.integers(1, 2)),
        key_heads=draw(st.integers(1, 2)),
        group=draw(st.integers(1, 2)),
        keys=keys,
        queries=draw(st.none() | st.just(1) | st.integers(1, keys)),
        size=draw(st.sampled_from([1, 5, 16, 24, 32, 64, 80])),
        kind=draw(st.sampled_from(["slope", "decay", "table", "none"])),
        multipliers=draw(st.sampled_from([None, (0.2, 2.0), (-0.05, 1.0)])),
        window=draw(st.none() | st.integers(1, keys + 1)),
        padded=draw(st.sampled_from([0, 0, 0.3, 0.98])),
        documents=draw(st.sampled_from([0, 0, 0.01, 0.3])),
        scale=draw(st.sampled_from([None, 0.3, -0.1])),
        interleaved=draw(st.booleans()),
        rise=draw(st.sampled_from([0, 0, 0.1, 0.3])),
        learned=draw(st.booleans()),
        seed=draw(st.integers(0, 99)),
    )


# Few enough to compile each for a GPU, with every feature in some of them.
