import pytest

from support.sites import stock_site


@pytest.fixture
def site(tmp_path):
    return stock_site(tmp_path, "1.3.0rc25")
