from ctr_models.bundle import load_bundle, read_bundle_info
from ctr_models.classic.blend import make_member_specs
from jobs.registry.model_registry import ModelRegistry
from tests.shop import ShopProject

DEFAULT_MODEL = "model={}"


def test_refresh_continues_the_network_and_trains_the_trees_on_the_window(tmp_path):
    shop, bundles = ShopProject(tmp_path), []
    for day_index in range(4):
        shop.write_day(day_index)
        if day_index >= 2:
            assert shop.run_refresh(day_index, DEFAULT_MODEL, "refresh.export=false").is_promoted
            bundles.append(ModelRegistry(shop.store, "shop").get_champion().bundle)
    (old_trees, old_network), (trees, network) = (
        [read_bundle_info(f"{bundle}/members/{number}") for number in (1, 2)] for bundle in bundles
    )
    assert (trees.warm_start, network.warm_start) == (None, f"{bundles[0]}/members/2")
    assert network.splits.train.start == old_network.splits.train.end
    assert trees.train.rows == old_trees.train.rows + network.train.rows
    assert [name for name in load_bundle(bundles[1]).model.columns if "context" in name] == ["_context_clicked"]


def test_default_network_omits_contexts_that_it_cannot_use(tmp_path):
    def get_contexts(*overrides):
        model = make_member_specs(ShopProject(tmp_path).load_spec(DEFAULT_MODEL, *overrides))[1].model
        return model.contexts if model.hyperparameters.get("pool_contexts") else []

    assert get_contexts() == ["clicked"]
    assert get_contexts("model.contexts=[page]") == ["page"]
    assert get_contexts("model.contexts=[]") == []
    assert get_contexts("model.features=[ad_ctr]") == []
    assert get_contexts("model.features=[advert]", "split={method: random}") == []
