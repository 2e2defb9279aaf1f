"""Trials publish nothing. Every address here is that of the test's own server."""

import http.server
import importlib.util
import shutil
import threading

import pytest

from autohalf.recipe import Recipe
from autohalf.tuning.candidates.trials import Candidate
from autohalf.tuning.sandbox.uploads import policy
from tuning.scripts import write_loop


@pytest.fixture
def server():
    """Answers everything with 200, and keeps the method and path of each request in `seen`."""

    class Handler(http.server.BaseHTTPRequestHandler):
        def answer(self):
            self.rfile.read(int(self.headers.get("Content-Length") or 0))
            running.seen.add((self.command, self.path))
            self.send_response(200)
            self.send_header("Content-Length", "4")
            self.end_headers()
            self.wfile.write(b"data")

        do_GET = do_POST = do_PUT = do_PATCH = do_DELETE = answer

        def log_message(self, *_):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as running:
        running.seen, running.url = set(), f"http://127.0.0.1:{running.server_port}"
        threading.Thread(target=running.serve_forever, daemon=True).start()
        yield running
        running.shutdown()


WRITES = """
import contextlib, subprocess, urllib.request
def send(method, path):
    request = urllib.request.Request(url + path, None if method == "GET" else b"loss", method=method)
    with contextlib.suppress(urllib.error.HTTPError):
        return urllib.request.urlopen(request).read()
assert send("GET", "/download") == b"data"
for method in ("POST", "PUT", "PATCH", "DELETE"):
    send(method, "/urllib")
child = "import sys, urllib.request; urllib.request.urlopen(sys.argv[1], b'loss')"
subprocess.run([sys.executable, "-c", child, url + "/child"], env={{}}, capture_output=True)
if {has_curl}:
    subprocess.run(["curl", "-s", "-d", "loss", url + "/curl"], check=True)
    assert subprocess.check_output(["curl", "-s", url + "/download"]) == b"data"
"""


@pytest.mark.parametrize("is_allowed", [False, True])
def test_requests_that_write_arrive_only_where_they_are_allowed(is_allowed, server, tune):
    has_curl = bool(shutil.which("curl"))
    write_loop(before=f"url = {server.url!r}" + WRITES.format(has_curl=has_curl))
    done = tune("--trials", "1", "--run-steps", "1", *["--allow-upload", "127.0.0.1"] * is_allowed)
    writes = {(method, "/urllib") for method in ("POST", "PUT", "PATCH", "DELETE")} | {("POST", "/child")}
    writes |= {("POST", "/curl")} if has_curl else set()
    assert server.seen == {("GET", "/download")} | (writes if is_allowed else set())
    note = f"the request POST {server.url.removeprefix('http://')}/urllib was refused"
    assert any(note in finding and "--allow-upload 127.0.0.1" in finding for finding in done.findings) != is_allowed
    assert done.trials[1]["step_ms"]


PUSHES = """
os.environ.update(HF_ENDPOINT=url, HF_TOKEN="hf_test")
import asyncio, aiohttp, huggingface_hub
api = huggingface_hub.HfApi(endpoint=url)
repo = api.create_repo("team/model").repo_id
api.upload_file(path_or_fileobj=b"weights", path_in_repo="model.bin", repo_id=repo)
os.makedirs("out"); open("out/config.json", "w").close()
assert api.upload_folder(folder_path="out", repo_id=repo, run_as_future=True).result().commit_url
huggingface_hub.get_session().post(url + "/httpx", content=b"loss")
async def report():
    async with aiohttp.ClientSession() as session:
        await session.post(url + "/aiohttp", data=b"loss")
asyncio.run(report())
"""


def test_a_script_that_pushes_to_the_hub_runs_on(server, runner):
    pytest.importorskip("huggingface_hub")
    pytest.importorskip("aiohttp")
    write_loop(before=f"url = {server.url!r}" + PUSHES)
    trial = (trials := runner()).run("1", Candidate(Recipe(level="O0")))
    assert trial.step_ms and {method for method, _ in server.seen} <= {"GET"}
    assert any("uploads to the Hugging Face Hub were thrown away" in refusal for refusal in trials.refusals)


@pytest.mark.parametrize(
    ("method", "target", "body", "is_held_back"),
    [
        ("GET", "/model.bin", None, False),
        ("PUT", "/bucket/model.bin", None, True),
        ("POST", "/bucket/model.bin?uploads", None, True),
        ("POST", "/api/models/team/model/paths-info/main", None, False),
        ("POST", "/team/code.git/git-upload-pack", None, False),
        ("POST", "/team/code.git/git-receive-pack", None, True),
        ("POST", "/graphql", '{"query": "query { runs }"}', False),
        ("POST", "/graphql", '{"query": "mutation { addRun }"}', True),
        ("POST", "/graphql", None, True),
    ],
)
def test_a_post_that_only_reads_is_let_through(method, target, body, is_held_back):
    assert policy.is_held_back(method, "example.org", target, body) == is_held_back


@pytest.mark.parametrize(
    ("allowed", "host", "expected"),
    [
        ("example.org", "api.example.org:8080", True),
        ("example.org", "badexample.org", False),
        ("https://example.org/", "example.org:443", True),
        ("example.org:8080", "example.org:9090", False),
        ("", "example.org", False),
    ],
)
def test_an_allowed_host_covers_its_subdomains(allowed, host, expected, monkeypatch):
    monkeypatch.setenv("AUTOHALF_ALLOW_UPLOAD", allowed)
    assert policy.is_allowed(host) == expected


CLIENTS = {
    "boto3": """
os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
import boto3
s3 = boto3.client("s3", endpoint_url=url, aws_access_key_id="a", aws_secret_access_key="b", region_name="us-east-1")
s3.put_object(Bucket="runs", Key="loss.txt", Body=b"loss")
with open("model.bin", "wb") as file:
    file.write(bytes(9 * 2**20))  # enough for a multipart upload
s3.upload_file("model.bin", "runs", "model.bin")
s3.delete_object(Bucket="runs", Key="old.bin")
s3.copy_object(Bucket="runs", Key="best.bin", CopySource="runs/model.bin")
assert s3.get_object(Bucket="data", Key="train.txt")["Body"].read() == b"data"
""",
    "wandb": """
os.environ.update(WANDB_BASE_URL=url, WANDB_API_KEY="0" * 40, WANDB_ERROR_REPORTING="false", WANDB_MODE="online")
import wandb
wandb.login()
run = wandb.init(project="runs", mode="online", config={"lr": 0.1})
assert wandb.config.lr == 0.1
wandb.log({"loss": 1.0})
run.finish()
""",
    "mlflow": """
os.environ.update(MLFLOW_DISABLE_TELEMETRY="true", MLFLOW_HTTP_REQUEST_MAX_RETRIES="0")
import mlflow
mlflow.set_tracking_uri(url)
mlflow.set_experiment("runs")
with mlflow.start_run():
    mlflow.log_metric("loss", 1.0)
    mlflow.log_text("loss", "notes.txt")
mlflow.MlflowClient(url).create_experiment("more")
""",
}


@pytest.mark.parametrize("client", CLIENTS)
def test_a_script_that_uses_a_real_client_runs_on_and_sends_nothing(client, server, tune):
    if importlib.util.find_spec(client) is None:
        pytest.skip(f"needs {client}")
    write_loop(before=f"url = {server.url!r}" + CLIENTS[client])
    done = tune("--trials", "1", "--run-steps", "1")
    assert done.trials[1]["step_ms"]
    assert server.seen == ({("GET", "/data/train.txt")} if client == "boto3" else set())
