import numpy as np
import pytest
import torch

from rarebox.config.architecture import ViTArchitecture
from rarebox.config.settings import settings_from
from rarebox.data.transforms import ResizeSpec
from rarebox.detections import Detections
from rarebox.labelling.acquisition import usefulness
from rarebox.labelling.annotation import Annotation, Box
from rarebox.labelling.calibration import ThresholdTuner, rescaled
from rarebox.labelling.framing import Framing, reframed
from rarebox.labelling.kernel_head import KernelHead
from rarebox.labelling.label_files import sample_of
from rarebox.labelling.online_pca import OnlinePCA
from rarebox.labelling.template_matching import THRESHOLD, match, template_of
from rarebox.labelling.token_crops import random_crop
from rarebox.model.box_ops import pairwise_iou
from rarebox.model.vit.dense_proposer import DenseProposer
from rarebox.training.augment.views import Targets
from rarebox.training.roi.table import NOT_REJECTED, RoITable


def painted(*objects):
    """Return (30, 40, 8) tokens that are 0 on the ground, and 1 in the channel given with each box."""
    channels = torch.full((30, 40), 7)
    for channel, (x0, y0, x1, y1) in objects:
        channels[y0:y1, x0:x1] = channel
    return torch.eye(8)[channels] * (channels < 7)[..., None]


def test_one_template_finds_its_like_at_other_sizes_and_nothing_else():
    alike = [(2, 2, 6, 6), (20, 3, 25, 8), (30, 20, 33, 23)]
    tokens = painted(*((0, box) for box in alike), (1, (10, 20, 14, 24)))
    boxes, scores = match(tokens, [template_of(tokens, torch.tensor(alike[0]).float())], [])
    assert (pairwise_iou(torch.tensor(alike).float(), boxes[:3]).amax(dim=1) > 0.7).all()
    assert scores[:3].min() > 2 * max(THRESHOLD, scores[3:].max())


def test_a_rejected_look_alike_lowers_the_scores_of_its_kind_only():
    tokens = painted((0, (2, 2, 6, 6)), (1, (20, 2, 24, 6)), (1, (20, 20, 24, 24)))
    tokens[..., 0] += tokens[..., 1]
    example, rejected = (template_of(tokens, torch.tensor(box).float()) for box in [(2, 2, 6, 6), (20, 2, 24, 6)])
    before, after = (match(tokens, [example], counter)[1][:3] for counter in ([], [rejected]))
    assert (after / before).tolist() == pytest.approx([1, 0.5, 0.5])


def test_boxes_stay_on_their_objects_in_random_crops():
    box, none, rng = (24, 6, 32, 16), torch.zeros(0, 4), np.random.default_rng(0)
    targets, seen = Targets(14.0 * torch.tensor([box]), torch.tensor([0]), none, none, torch.zeros(0)), 0
    for _ in range(40):
        tokens, cropped = random_crop(painted((0, box)), targets, 14, rng)
        if len(cropped.boxes):
            rows, columns = (tokens[..., 0] > 0.5).nonzero().T
            extent = torch.stack([columns.min(), rows.min(), columns.max() + 1, rows.max() + 1])
            assert (cropped.boxes[0] / 14 - extent).abs().max() <= 0.75
            seen += 1
        else:
            assert len(cropped.ignored) or tokens[..., 0].max() < 0.5
    assert seen > 20


def test_a_refitted_pca_keeps_what_the_proposer_computes():
    generator = torch.Generator().manual_seed(0)
    views = [torch.randn(12, 12, 2, 8, generator=generator) * (1 + number) + number for number in range(4)]
    proposer = DenseProposer(16, 14, ViTArchitecture())
    pca, outputs, matrices = OnlinePCA(proposer), [], []
    for count in (1, 4):
        for number, view in enumerate(views[:count]):
            pca.observe((number,), view)
        assert pca.update() and not pca.update()
        outputs.append(proposer.entry(proposer.tokens(views[0])))
        matrices.append(proposer.projection.matrix.clone())
    assert not torch.allclose(*matrices, atol=0.01) and torch.allclose(*outputs, atol=0.05)


def head_of(*groups):
    """Fit a head of two classes to groups of eight RoIs, each given as its place, label and rejected class."""
    places, labels, rejected = (
        torch.tensor(column).repeat_interleave(8, dim=0) for column in zip(*groups, strict=True)
    )
    features = places + 0.02 * torch.randn(places.shape, generator=torch.Generator().manual_seed(0))
    return KernelHead(RoITable(features, labels, *[labels] * 6, rejected), 2)


CAT, DOG, ROCK = (1.0, 0.0, 0.0), (0.0, 1.0, 0.0), (0.0, 0.0, 1.0)


def test_the_head_tells_classes_and_background_apart():
    head = head_of((CAT, 0, NOT_REJECTED), (DOG, 1, NOT_REJECTED), (ROCK, 2, NOT_REJECTED))
    assert torch.allclose(head.scores(torch.tensor([CAT, DOG, ROCK])), torch.eye(3, 2), atol=0.2)


def test_a_rejection_lowers_its_own_class_and_leaves_the_other():
    known, cat_like, dog_like = [(CAT, 0, NOT_REJECTED), (DOG, 1, NOT_REJECTED)], (0.6, 0.0, 0.8), (0.0, 0.9, 0.1)
    before, after = (
        head_of(*known, *more).scores(torch.tensor([cat_like, dog_like, CAT]))
        for more in ([], [(cat_like, 2, 0), (dog_like, 2, 0)])
    )
    assert before[0, 0] > 0.5 and after[0, 0] < 0.2 and after[1, 1] > 0.8 and after[2, 0] > 0.8


@pytest.mark.parametrize(("wrong", "right"), [(0.15, 0.25), (0.42, 0.6)])
def test_the_tuned_threshold_falls_between_wrong_and_right_scores(wrong, right):
    boxes = [(10.0 * n, 0.0, 10.0 * n + 8, 8.0) for n in range(20)]
    found, tuner = Detections(boxes, [right] * 10 + [wrong] * 10, ["a"] * 20), ThresholdTuner()
    for image in range(5):
        tuner.record(image, found, {"a": 0.33}, Annotation((200, 8), tuple(Box("a", box) for box in boxes[:10])))
    assert (rescaled(found, {"a": 0.33 * tuner.factor}).scores >= 0.5).tolist() == [True] * 10 + [False] * 10


def test_more_boxes_and_rarer_classes_are_more_useful():
    expected = [{}, {"common": 1.0}, {"common": 5.0}, {"rare": 1.0}]
    values = usefulness(expected, {"common": 500, "rare": 2}, np.ones((4, 2)), np.ones((1, 2)))
    assert values.argsort().tolist() == [0, 1, 2, 3]


def test_a_scene_without_labels_is_more_useful_than_an_outlier_or_a_labelled_scene():
    labelled, unlabelled, outlier = np.eye(3)
    values = usefulness([{}] * 9, {}, np.array([labelled] * 4 + [outlier] + [unlabelled] * 4), labelled[None])
    assert values[0] < values[4] < values[5]


def test_a_new_scene_comes_before_a_crowd_of_a_class_once_that_has_many_boxes():
    known, new = np.eye(2)
    expected, embeddings = [{"fish": 30.0}, {}, {}, {}], np.array([known, known, new, new])
    assert [usefulness(expected, {"fish": n}, embeddings, known[None]).argmax() for n in (5, 200)] == [0, 2]


def test_small_boxes_in_large_images_bring_tiles_and_large_ones_end_them(tmp_path):
    def labelled(side):
        return [
            sample_of(tmp_path, "", Annotation((4000, 3000), (Box("a", (3000, 2000, 3000 + side, 2000 + side)),)), ())
        ]

    start, settings = Framing(ResizeSpec(448, multiple=14)), settings_from({})
    assert reframed(start, labelled(900), labelled(900), settings) == start
    tiled = reframed(start, labelled(50), labelled(50), settings)
    whole, first, *_ = tiled.training_views(labelled(50)[0])
    assert whole.crops[0].window == (0, 0, 4000, 3000) and first.crops[0].place(labelled(50)[0].boxes)[1].all()
    assert reframed(tiled, labelled(55), labelled(55), settings) == tiled
    assert reframed(tiled, labelled(900), labelled(900), settings).tile == 0
