"""Stand-ins for the calls that change the Hugging Face Hub. Its xet uploads run in Rust, where no request is seen."""

import contextlib
import functools
import sys
from collections.abc import Callable
from typing import Any
from urllib.parse import urlsplit

from ....common.after_import import after_import, patch
from . import policy

_COMMITS = ("create_commit", "upload_file", "upload_folder", "delete_file", "delete_files", "delete_folder")
_WITHOUT_RESULT = (
    "preupload_lfs_files", "upload_large_folder", "batch_bucket_files", "copy_files", "super_squash_history",
    "create_branch", "delete_branch", "create_tag", "delete_tag", "delete_repo", "move_repo", "update_repo_settings",
    "update_repo_visibility",
)  # fmt: skip
_pretended_repos: set[str] = set()


def discard_uploads() -> None:
    after_import("huggingface_hub.hf_api", _replace_methods)
    after_import("huggingface_hub.repocard", _pretend_repos_have_no_card)
    for module, kinds in {
        "datasets.arrow_dataset": ["Dataset"],
        "datasets.iterable_dataset": ["IterableDataset"],
        "datasets.dataset_dict": ["DatasetDict", "IterableDatasetDict"],
    }.items():
        after_import(module, functools.partial(_replace_pushes_of_datasets, kinds))


def _replace_methods(hf_api: Any) -> None:
    results: dict[str, Callable[..., Any]] = {"create_repo": _repo_url, **dict.fromkeys(_COMMITS, _commit_info)}
    for name, result in (results | dict.fromkeys(_WITHOUT_RESULT, lambda *_: None)).items():
        if hasattr(hf_api.HfApi, name):
            patch(hf_api.HfApi, name, functools.partial(_pretend, result))
            if hasattr(hf_api, name):  # `huggingface_hub.upload_file` is a method of one instance
                setattr(hf_api, name, getattr(hf_api.api, name))


def _pretend(result: Callable[..., Any], method: Any, api: Any, *args: Any, **kwargs: Any) -> Any:
    import inspect  # every Python process of a trial loads this file, and few get here
    from concurrent.futures import Future

    if policy.is_allowed(api.endpoint):
        return method(api, *args, **kwargs)
    policy.note_discarded("the Hugging Face Hub", urlsplit(api.endpoint).netloc)
    given = inspect.signature(method).bind_partial(api, *args, **kwargs).arguments
    if not given.get("run_as_future"):
        return result(api, given)
    future: Future = Future()
    future.set_result(result(api, given))
    return future


def _repo_url(api: Any, given: dict[str, Any]) -> Any:
    if "/" not in (repo := given["repo_id"]):
        owner = "user"
        with contextlib.suppress(Exception):  # nothing is sent, so a trial needs no token
            owner = api.whoami(given.get("token"))["name"]
        repo = f"{owner}/{repo}"
    _pretended_repos.add(repo)
    return sys.modules["huggingface_hub.hf_api"].RepoUrl(_address(api, repo, given), endpoint=api.endpoint)


def _address(api: Any, repo: str, given: dict[str, Any]) -> str:
    kind = given.get("repo_type") or "model"
    return f"{api.endpoint}/{'' if kind == 'model' else f'{kind}s/'}{repo if '/' in repo else f'user/{repo}'}"


def _commit_info(api: Any, given: dict[str, Any]) -> Any:
    kind, oid = sys.modules["huggingface_hub.hf_api"].CommitInfo, "0" * 40
    texts = {name: given.get(name) or "" for name in ("commit_message", "commit_description")}
    endpoint = {"_endpoint": api.endpoint} if "_endpoint" in kind.__dataclass_fields__ else {}
    return kind(commit_url=f"{_address(api, given['repo_id'], given)}/commit/{oid}", oid=oid, **texts, **endpoint)


def _pretend_repos_have_no_card(repocard: Any) -> None:
    """`model.push_to_hub` reads the card of the repository that it has just created."""

    def download(hf_hub_download: Any, repo: str, *args: Any, **kwargs: Any) -> Any:
        errors = sys.modules["huggingface_hub.utils"]
        try:
            return hf_hub_download(repo, *args, **kwargs)
        except errors.RepositoryNotFoundError as error:
            if repo in _pretended_repos:
                raise errors.LocalEntryNotFoundError(f"{repo} has no card") from error
            raise

    patch(repocard, "hf_hub_download", download)


def _replace_pushes_of_datasets(kinds: list[str], module: Any) -> None:
    """They would encode the whole data set, and then list the files of a repository that was never created."""

    def push(push_to_hub: Any, dataset: Any, repo_id: str, *args: Any, **kwargs: Any) -> Any:
        api = sys.modules["huggingface_hub"].HfApi(endpoint=sys.modules["datasets.config"].HF_ENDPOINT)
        if policy.is_allowed(api.endpoint):
            return push_to_hub(dataset, repo_id, *args, **kwargs)
        policy.note_discarded("the Hugging Face Hub", urlsplit(api.endpoint).netloc)
        return _commit_info(api, {"repo_id": "/".join(repo_id.split("/")[-2:]), "repo_type": "dataset"})

    for kind in (getattr(module, name, None) for name in kinds):
        if hasattr(kind, "push_to_hub"):
            patch(kind, "push_to_hub", push)
