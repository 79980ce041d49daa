import shutil

import pytest

from tests.shop import ShopProject


@pytest.fixture(scope="package")
def shop_template(tmp_path_factory):
    shop = ShopProject(tmp_path_factory.mktemp("shop"))
    for index in range(3):
        shop.write_day(index)
    assert shop.run_refresh(2).is_promoted
    return shop


@pytest.fixture
def shop(shop_template, tmp_path):
    """A project with three days and a champion trained on them. Using a copy also tests that a store can be moved."""
    return ShopProject(shutil.copytree(shop_template.directory, tmp_path / "shop"))
