import datetime
import platform

import pytest

from forerun._text.dates import strftime


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="GNU's strftime is the oracle")
@pytest.mark.parametrize("moment", [(2025, 1, 5, 0, 4, 9), (2026, 12, 31, 15, 40, 0)])
def test_dates_are_written_as_gnu_writes_them(moment):
    moment = datetime.datetime(*moment)
    formats = ["%Y年%-m月%-d日", "100%% on %Od, %Ey", "%Q and %", "%f%z%Z", "%s"]
    for letter in "aAbBcCdDeFgGhHIjklmMnpPrRStTuUVwWxXyY":
        formats += [f"%{flags}{letter}" for flags in ("", "-", "_", "0", "^", "#", "12", "_3")]
    ours = {format: strftime(moment, format) for format in formats}
    assert ours == {format: moment.strftime(format) for format in formats}
