import pytest
from samples import sample

from rarebox.config.architecture import ViTArchitecture
from rarebox.config.model_card import ModelCard
from rarebox.config.settings import settings_from
from rarebox.data.dataset import Dataset
from rarebox.data.transforms import ResizeSpec
from rarebox.training.auto_config import auto_image_size, untiled_classes, with_room, with_tiles_for


@pytest.mark.parametrize(
    ("size_wh", "side", "image_size", "tile"),
    [
        ((416, 416), 200, 392, None),
        ((576, 768), 35, 518, None),
        ((200, 200), 80, 392, None),
        ((4000, 3000), 900, 448, None),
        ((2000, 2000), 20, 448, 358),
        ((4000, 3000), 60, 448, 800),
        ((300, 300), 6, 448, None),
    ],
)
def test_sizes_follow_from_the_boxes(size_wh, side, image_size, tile):
    data = Dataset([sample([0, 0, side, side], "a", size_wh)], ("a",))
    assert auto_image_size(settings_from({}), data, 14) == (image_size, tile or 0)


@pytest.mark.parametrize(("boxes", "room"), [(3, 100), (200, 300), (2000, 600)])
def test_crowded_data_gets_more_proposals(boxes, room):
    data = Dataset([sample([[0, 0, 9, 9]] * boxes, "a" * boxes)], ("a",))
    assert with_room(ViTArchitecture(), data).min_proposals == room


def test_a_rare_class_of_small_objects_has_a_say_beside_many_large_ones():
    large, small = sample([[0, 0, 900, 900]] * 500, "a" * 500, (4000, 3000)), sample([0, 0, 40, 40], "b", (4000, 3000))
    data = Dataset([large, small], ("a", "b"))
    assert auto_image_size(settings_from({}), data, 14) == (448, 533)
    assert untiled_classes(data, ResizeSpec(448, multiple=14), 533) == ["a"]


@pytest.mark.parametrize(("may_tile", "tile", "untiled"), [(True, 533, ["a"]), (False, 0, [])])
def test_a_small_class_that_is_added_gets_tiles_of_its_own_unless_the_user_ruled_them_out(may_tile, tile, untiled):
    size, settings = {"long_side": 448, "multiple": 14}, {"preset": "fast", "tile": 0}
    card = ModelCard(["a", "b"], {}, {}, settings, {}, size, may_tile=may_tile)
    card = with_tiles_for(card, Dataset([sample([0, 0, 40, 40], "b", (4000, 3000))], ("b",)))
    assert (card.settings["tile"], card.untiled) == (tile, untiled)
