"""The float64 reference and the tolerances of the tests, parity, the demo and the benchmark.

This is not public API. It shares no attention or mask code with the library that it checks.

    dense       `exact`, the formula in float64
    visibility  masks spelled out from their rules, in a form that is small at any sequence length
    sampled     `sample_attention`, which applies the formula to a few heads at the real size
    tolerance   how far a result may be from the reference
"""
