from colour_model import BERRIES, ColourModel

import rarebox
from rarebox.labelling.model_protocol import Fit
from rarebox.labelling.worker import Worker


class NeverDone(ColourModel):
    def fit(self, cancelled):
        super().fit(cancelled)
        return Fit.BEHIND


def test_the_open_image_comes_first_and_long_learning_does_not_starve_the_others(photos, tmp_path):
    project = rarebox.Project(photos, tmp_path / "project", learner=NeverDone)
    project.set_boxes("0.png", [BERRIES[0]], ["berry"], complete=False)
    worker, ids = Worker(project.assistant), [*project.store.images]
    worker.attend_to([ids[2]])
    for _ in range(2):
        worker.step()
    assert [*project.assistant.found] == [ids[2]]
    assert all(worker.step() for _ in range(12))
    assert project.assistant.found.keys() == {*ids}
