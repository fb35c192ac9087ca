"""What needs no Ray process."""

import os
from contextlib import closing
from unittest.mock import Mock

import pytest
from ray._private import auto_init_hook, node, ray_constants, services, worker
from ray._private.runtime_env import uv_runtime_env_hook
from typer.testing import CliRunner

from art_hipfire.cli import app
from art_hipfire.cluster import ClusterBackend, ray_setup, runtime, worker_pool
from art_hipfire.cluster.gloo_group import BrokenGroupError, GlooGroup
from art_hipfire.cluster.learner import deal
from art_hipfire.cluster.placement import Placement
from art_hipfire.cluster.worker import WorkerInfo, WorkerSpec
from art_hipfire.common.cancellation import check_cancelled
from art_hipfire.experiment import Experiment
from hipfire_adapters.settings import Settings
from tests.support.serving import until


def test_items_are_dealt_by_size_and_keep_their_order():
    assert deal([1, 9, 2, 3, 4], 2, int) == [[1, 9], [2, 3, 4]]
    assert deal([5], 3, int) == [[5], [], []]


def test_an_abandoned_ring_stops_its_update_at_the_next_check():
    ring = GlooGroup("test", 0, 1)
    assert ring.run(lambda: check_cancelled() or "done") == "done"
    with pytest.raises(BrokenGroupError, match="given up"):
        ring.run(lambda: ring.abandon() or check_cancelled())


def test_a_session_that_a_full_home_left_out_is_still_attached_after_a_move():
    placement = Placement(2)
    home = placement.home("", None, "opening")
    for session in "abc":
        placement.join(home, "", session)
    placement.choose_worker(home, [worker_pool.WorkerHandle(0, None, None)], "opening", 1)
    assert placement.home("", "a", "opening") is home and home.unsent == {"a", "c"}


@pytest.fixture
def spawn(monkeypatch):
    """Stands in for Ray under a pool, and gives what makes its actors."""
    ray = Mock(wait=lambda ready, timeout: (ready, []), get=lambda value: value)
    monkeypatch.setattr(worker_pool, "ray", ray)
    return ray.remote().options().remote


async def test_a_worker_that_ray_refuses_fails_the_start(spawn):
    spawn.side_effect = ValueError("no such resource")
    with closing(worker_pool.WorkerPool([WorkerSpec("m", {}, Settings(), 1)], {}, 30)) as one:
        await until(lambda: one.dead)
        with pytest.raises(ValueError, match="no such resource"):
            await one.started()


async def test_a_successor_is_told_that_it_is_one(spawn):
    start = spawn().start.remote
    start.return_value = WorkerInfo({}, None, "policy")
    with closing(worker_pool.WorkerPool([WorkerSpec("m", {}, Settings(), 1)], {}, 30)) as one:
        (await one.live_workers())[0].alive = False
        await one.live_workers()
    assert [call.args[0].successor for call in start.call_args_list] == [False, True]


async def test_gpus_that_are_being_freed_are_waited_for(monkeypatch):
    seen = iter([{}, {"GPU": 1}, {"GPU": 2}, "never read"])
    monkeypatch.setattr(runtime.ray, "cluster_resources", lambda: {"GPU": 2})
    monkeypatch.setattr(runtime.ray, "available_resources", seen.__next__)
    await runtime._wait_for_free_gpus(None)
    assert list(seen) == ["never read"]


@pytest.mark.parametrize(
    ("cluster", "asked", "plan"),
    [
        ({"GPU": 8, "CPU": 64}, (None, None, 4, True), (8, {"num_gpus": 1, "num_cpus": 0})),
        ({"GPU": 8, "CPU": 64}, (3, "cpu", 4, False), (3, {"num_gpus": 0, "num_cpus": 4})),
        ({}, (None, None, 1, True), (2, {"num_gpus": 0, "num_cpus": 0})),
        ({}, (4, "cuda", 1, False), (4, {"num_gpus": 1, "num_cpus": 0})),  # an autoscaler may bring them
        ({"GPU": 1}, (2, None, 1, True), (2, {"num_gpus": 0.5, "num_cpus": 0})),
        ({"GPU": 2}, (7, None, 1, True), (7, {"num_gpus": 0.25, "num_cpus": 0})),
        ({}, (2, "cuda", 1, True), "0 are free"),
        ({}, (None, "cuda", 1, False), "0 are free"),
    ],
)
def test_each_worker_reserves_a_gpu_if_there_are_any(monkeypatch, cluster, asked, plan):
    for name in ("cluster_resources", "available_resources"):
        monkeypatch.setattr(runtime.ray, name, lambda: cluster)
    if isinstance(plan, str):
        with pytest.raises(ValueError, match=plan):
            runtime._plan_workers(*asked)
    else:
        assert runtime._plan_workers(*asked) == plan


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"device": "cuda:1"}, "Ray picks each worker's GPU"),
        ({"slots": 0}, "slots must be"),
        ({"address": "ray://127.0.0.1:9"}, "Ray Client"),
    ],
)
async def test_bad_options_are_refused_before_ray_starts(monkeypatch, checkpoint, options, message):
    monkeypatch.setattr(ray_setup.ray, "is_initialized", lambda: False)
    monkeypatch.delattr(ray_setup.ray, "init")
    with pytest.raises(ValueError, match=message):
        await runtime.ClusterRuntime.open(checkpoint(), Settings(), **options)


@pytest.mark.parametrize("address", [None, "127.0.0.1:9"])
def test_ray_is_reached_without_a_look_beyond_this_machine_or_an_upload(no_ray, monkeypatch, address):
    def init(*_, **options):
        seen.append((services.get_node_ip_address(), worker._maybe_modify_runtime_env(None, False)))

    seen = []
    no_ray.side_effect = init
    monkeypatch.setattr(worker, "_global_node", None)
    monkeypatch.setattr(services, "node_ip_address_from_perspective", lambda _: "an outside route")
    monkeypatch.setattr(uv_runtime_env_hook, "_get_uv_run_cmdline", lambda: ["uv", "run", "script.py"])
    monkeypatch.setattr(uv_runtime_env_hook, "hook", lambda _: "an upload")
    assert ray_setup.connect(address) == (address is None)
    auto_init_hook.auto_init_ray()  # what any call does first once Ray has been shut down
    assert seen == [("127.0.0.1", None)]


@pytest.fixture
def no_ray(monkeypatch):
    """Undoes what `connect` changes, and keeps it from starting anything."""
    monkeypatch.setattr(os, "environ", {key: x for key, x in os.environ.items() if key != "RAY_ADDRESS"})
    monkeypatch.setattr(ray_setup, "_started_here", ray_setup._started_here)
    monkeypatch.setattr(ray_constants, "ENABLE_RAY_CLUSTER", True)
    monkeypatch.setattr(auto_init_hook, "enable_auto_connect", True)
    monkeypatch.setattr(ray_setup.ray, "is_initialized", lambda: False)
    monkeypatch.setattr(ray_setup.ray, "init", Mock())
    return ray_setup.ray.init


def test_a_local_ray_starts_no_api_server_and_gets_its_method_back(no_ray, monkeypatch):
    monkeypatch.setattr(node.Node, "start_api_server", start := Mock())
    no_ray.side_effect = lambda *_, **options: node.Node.start_api_server(None, include_dashboard=False)
    ray_setup.connect(None)
    assert no_ray.call_args.kwargs["resources"] == {"TPU": 0}
    assert node.Node.start_api_server is start and not start.called


@pytest.mark.parametrize(
    ("owner", "name"),
    [
        (node.Node, "start_api_server"),
        (ray_constants, "ENABLE_RAY_CLUSTER"),
        (ray_constants, "RAY_ENABLE_UV_RUN_RUNTIME_ENV"),
        (auto_init_hook, "enable_auto_connect"),
    ],
)
def test_a_ray_that_lacks_an_overridden_name_is_not_started(no_ray, monkeypatch, owner, name):
    monkeypatch.delattr(owner, name)
    with pytest.raises(AttributeError, match=name):
        ray_setup.connect(None)
    assert not no_ray.called


@pytest.mark.parametrize("options", [{"workers": 0}, {"threads": 1.5}, {"timeout": 0}, {"store": "http://x"}])
def test_bad_arguments_are_named(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        ClusterBackend(**options)


def test_flags_reach_their_backend_or_are_refused(capsys):
    flags = ["--model", "m", "--backend", "ray", "--workers", "3", "--kv", "q8"]
    assert Experiment.parse(flags).open_backend()._options.items() >= {"workers": 3, "kv": "q8"}.items()
    for wrong, message in (
        (["--backend", "local"], "--workers has no meaning with --backend local"),
        (["--sampler", "vllm", "--sampler-url", "x"], "--sampler has no meaning with --backend ray"),
    ):
        with pytest.raises(SystemExit, match="2"):
            Experiment.parse(flags + wrong)
        assert message in capsys.readouterr().err


def test_a_script_that_has_its_own_workers_or_store_keeps_them():
    class Flags(Experiment):
        workers: int = 16
        store: str = "corner shop"

    assert Flags.parse(["--model", "m", "--workers", "4"]).open_backend()._pipeline_settings.store is None


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--workers", "2", "--tinker"], "without --workers"),
        (["--workers", "2", "--sampler", "tinker"], "it needs the weights"),
        (["--store", "http://x"], "Cannot serve m"),
    ],
)
def test_serve_refuses_what_workers_cannot_do(flags, message):
    result = CliRunner().invoke(app, ["serve", "m", "--port", "0", *flags], env={"COLUMNS": "200"})
    assert result.exit_code and message in result.output
