"""Plays episodes of a verifiers environment for a training script. See docs/agents.md.

verifiers needs an older `openai` than art-hipfire does, so this runs in a Python environment of its own. The
argument is the environment's config, as JSON.
"""

import json
import sys
from collections.abc import AsyncIterator

import verifiers.v1 as vf
from aiohttp import web

env = vf.load_environment(vf.SingleAgentEnvConfig.model_validate(json.loads(sys.argv[1])))
tasks = list(env.taskset)


async def play(request: web.Request) -> web.Response:
    """Play one task. The session headers put its turns in the rollout that sent this request."""
    asked = await request.json()
    # Without a variable of another name, verifiers would send the user's Prime key.
    client = vf.EvalClientConfig(base_url=asked["base_url"], headers=asked["headers"], api_key_var="NO_KEY")
    episode = await env.run_episode(tasks[asked["task"]], vf.ModelContext(asked["model"], client))
    if not episode.ok:
        errors = [*episode.errors, *(error for trace in episode.traces for error in trace.errors)]
        raise web.HTTPBadGateway(text=str(errors))
    return web.json_response({"reward": sum(trace.reward for trace in episode.traces)})


async def serving(app: web.Application) -> AsyncIterator[None]:
    async with env.serving():
        yield


if __name__ == "__main__":
    app = web.Application()
    app.cleanup_ctx.append(serving)
    app.router.add_post("/episode", play)
    web.run_app(app, host="127.0.0.1", port=int(sys.argv[2]))
