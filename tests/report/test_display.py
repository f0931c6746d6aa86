import math

import numpy as np
import pytest

from mechsteer.display import Tabular, cell, table
from mechsteer.stats import Estimate


class Sample(Tabular):
    def tables(self):
        return {"<b>": table([{"text": "<i>\n", "rate": Estimate(0.5, 0.25, 0.75, 8)}]), "Empty": table([])}


@pytest.mark.parametrize(
    ("value", "text"),
    [
        (None, "n/a"),
        (math.nan, "n/a"),
        (Estimate(), "n/a"),
        (0.0, "0.000"),
        (np.float32(2e-5), "2e-05"),
        (3, "3"),
    ],
)
def test_neither_undefined_nor_small_reads_as_zero(value, text):
    assert cell(value) == text


def test_tables_as_text_and_html():
    assert repr(Sample()) == "<b>\ntext   rate\n<i>\\n  0.500 [0.250, 0.750]\n\nEmpty"
    assert "<i>" not in Sample()._repr_html_() and "<td>0.500 [0.250, 0.750]</td>" in Sample()._repr_html_()
