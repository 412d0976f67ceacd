import io
import socket
import subprocess
import sys
import threading
import time
from urllib.parse import urlsplit

import httpx
import pytest
from colour_model import BERRIES, LEAF, ColourModel
from PIL import Image

import rarebox
from rarebox import RareboxError
from rarebox.data.loading.load import load_dataset
from rarebox.labelling.server import serving


class Client(httpx.Client):
    def __init__(self, url):
        super().__init__(base_url=url, trust_env=False, verify=False, timeout=30)

    def call(self, route, **body):
        return self.post(f"api/{route}", json=body).raise_for_status().json()

    def draw(self, xyxy, label):
        image = self.call("images")[0]["id"]
        edits = [{"image": image, "add": [{"label": label, "xyxy": xyxy}]}]
        return self.call("edit", title="Draw", edits=edits, image=image)["image"]

    def wait_for(self, condition, **view):
        for _ in range(1500):
            if condition(state := self.call("state", **view)):
                return state
            time.sleep(0.02)
        raise AssertionError(f"never reached from {state}")


@pytest.fixture
def client(project, serve):
    with Client(serve(project).url) as client:
        yield client


def test_only_its_own_page_with_the_token_is_answered(client):
    url = urlsplit(str(client.base_url))
    assert url.hostname == "127.0.0.1" and "default-src 'self'" in client.get("").headers["content-security-policy"]
    for path in ("/", "/api/images", f"{url.path[:-2]}/api/images", "/é/api/images"):
        assert client.post(f"http://{url.netloc}{path}", json={}).status_code == 403
    for headers in ({"host": "example.com"}, {"origin": "http://example.com"}, {"origin": "null"}):
        assert client.post("api/images", json={}, headers=headers).status_code == 403
    assert client.post("api/images", json={}, headers={"origin": f"http://{url.netloc}"}).status_code == 200


def test_no_file_outside_the_images_is_served(project, reopen, serve, tmp_path):
    secret = tmp_path / "secret.png"
    Image.new("RGB", (400, 300)).save(secret)
    project.set_boxes("0.png", [LEAF], ["leaf"])
    file = project.store.folder / "labels" / "0.json"
    file.write_text(file.read_text().replace("photos/0.png", "secret.png"))
    client = Client(serve(reopen()).url)
    (outside,) = (row["id"] for row in client.call("images") if row["status"] == "problem")
    for image in (outside, str(secret), "../secret.png"):
        assert client.get("api/picture", params={"image": image}).status_code == 400
    assert client.get("api/counts", params={"model": "../.."}).status_code == 400
    assert client.get("%2e%2e/server.py").status_code == 404


@pytest.mark.parametrize("body", [b"{", b"[]", b'{"title": "", "edits": [{"image": "x"}]}', b"\xff"])
def test_malformed_requests_get_a_message(client, body):
    response = client.post("api/edit", content=body)
    assert response.status_code == 400 and response.json()["error"]


def test_a_crop_shows_its_box_in_the_middle(client):
    box = dict(zip(("x0", "y0", "x1", "y1"), LEAF, strict=True))
    response = client.get("api/picture", params={"image": client.call("images")[0]["id"], "kind": "crop"} | box)
    crop = Image.open(io.BytesIO(response.content))
    assert crop.getpixel((128, 128))[0] < 20 and crop.getpixel((15, 128))[0] > 180


def test_an_edit_sent_twice_counts_once_and_the_worker_proposes_everywhere(client):
    client.draw(BERRIES[0], "berry")
    image = client.draw(BERRIES[0], "berry")
    assert len(image["boxes"]) == 1
    client.wait_for(lambda state: state["model"]["canPropose"] and state["model"]["searched"] == 4, image=image["id"])
    scores = [crop["box"]["score"] for crop in client.call("crops", name="berry", kind="proposals")]
    assert scores == sorted(scores, reverse=True) and sum(score > 0.5 for score in scores) == 11


def test_edits_are_saved_while_the_model_is_stuck_and_after_it_fails(photos, tmp_path, serve):
    release, attempts = threading.Event(), iter([False, True])

    def load():
        release.wait()
        if not next(attempts):
            raise RareboxError("The weights cannot be downloaded.")
        return ColourModel()

    client = Client(serve(rarebox.Project(photos, tmp_path / "project", learner=load)).url)
    assert len(client.draw(BERRIES[0], "berry")["boxes"]) == 1
    release.set()
    client.wait_for(lambda state: state["model"]["error"] == "The weights cannot be downloaded.")
    assert len(client.draw(LEAF, "leaf")["boxes"]) == 2
    client.call("rescan")
    client.wait_for(lambda state: state["model"]["canPropose"])


def test_training_is_cancelled_fails_and_finishes(client, project):
    folder = project.store.folder
    client.draw(LEAF, "leaf")
    (folder / "hang").touch()
    client.call("train")
    client.wait_for(lambda state: state["training"]["progress"]["done"] == 3)
    client.call("cancel")
    assert client.call("state")["training"]["state"] == "cancelled" and not any((folder / "models").iterdir())
    (folder / "hang").rename(folder / "crash")
    client.call("train")
    failed = client.wait_for(lambda state: state["training"]["state"] == "failed")
    assert "MemoryError: no room" in failed["training"]["progress"]["error"]
    (folder / "crash").unlink()
    client.call("train")
    client.wait_for(lambda state: state["training"]["state"] == "finished")
    assert client.get("api/counts", params={"model": client.call("models")[0]["name"]}).text == "file_name,berry"


def test_a_second_server_and_a_used_port_are_refused(project, serve):
    with socket.create_server(("127.0.0.1", 0)) as taken, pytest.raises(RareboxError, match="--port"):
        serving(project, [], taken.getsockname()[1]).__enter__()
    serve(project)
    with pytest.raises(RareboxError, match="another process"):
        serve(project)


def test_the_demo_continues_and_overwrite_keeps_the_earlier_labels(tmp_path, monkeypatch):
    def draw_and_interrupt(url):
        drawn.append(len(Client(url).draw([1, 1, 9 + len(drawn), 9], "disc")["boxes"]))
        raise KeyboardInterrupt

    monkeypatch.setattr("rarebox.labelling.project._load_learner", lambda *_: ColourModel())
    monkeypatch.setattr("rarebox.commands.label.DEMO_SCENES", 2)
    drawn, out = [], tmp_path / "demo"
    for overwrite in (False, False, True):
        rarebox.label(demo=True, out=out, port=0, browser=False, overwrite=overwrite, on_ready=draw_and_interrupt)
    assert drawn == [1, 2, 1] and load_dataset(out).box_counts() == {"disc": 1}
    assert load_dataset(out / "labels-replaced-1").box_counts() == {"disc": 2}


def test_the_command_prints_its_address_and_a_kill_loses_no_saved_edit(photos, tmp_path):
    command = [sys.executable, "-m", "rarebox", "label", photos, "--out", tmp_path / "project", "--no-browser"]
    with subprocess.Popen([*command, "--port", "0"], stdout=subprocess.PIPE, text=True) as process:
        try:
            Client(process.stdout.readline().strip()).draw(LEAF, "leaf")
        finally:
            process.kill()
    assert load_dataset(tmp_path / "project").box_counts() == {"leaf": 1}
