import pytest
from langchain_core.tools import tool
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.prebuilt import ToolNode, tools_condition

import art_hipfire as art
from art_hipfire.langgraph import init_chat_model, wrap_rollout
from tests.support.errand import ask, new_backend, new_model
from tests.support.taught import GREETING


@tool
def get_weather(city: str) -> str:
    """Get the weather in a city."""
    return {"Paris": "sunny", "Oslo": "foggy"}[city]


@pytest.fixture
async def model(tmp_path, taught):
    async with new_backend(tmp_path, context=4096) as backend:
        yield await new_model(backend, taught)


def agent(chat):
    async def think(state):
        return {"messages": [await chat.bind_tools([get_weather]).ainvoke(state["messages"])]}

    graph = StateGraph(MessagesState).add_node(think).add_node("tools", ToolNode([get_weather]))
    graph.add_edge(START, "think").add_conditional_edges("think", tools_condition).add_edge("tools", "think")
    return graph.compile()


async def test_a_graph_is_trained_on_the_tokens_that_it_sampled(model):
    async def rollout(reward):
        chat = init_chat_model(model.name, temperature=0.2, streaming=bool(reward))
        await agent(chat).ainvoke({"messages": [("user", "What is the weather in Paris and Oslo?")]})
        await chat.ainvoke("Hello!")
        with art.no_capture():
            await chat.ainvoke("Hello!")
        return art.Trajectory(reward=reward, messages_and_choices=[])

    groups = await art.gather_trajectory_groups(
        [art.TrajectoryGroup(wrap_rollout(model, rollout)(reward) for reward in (0, 1))]
    )
    for trajectory in groups[0]:
        assert [message["role"] for message in trajectory.messages()].count("tool") == 2
        assert trajectory.messages()[-1]["content"] == "It is sunny and foggy."
        assert trajectory.tools[0]["function"]["name"] == "get_weather"
        assert [[m["content"] for m in h.messages()] for h in trajectory.additional_histories] == [
            ["Hello!", GREETING]
        ]
    metrics = (await model.train(groups)).metrics
    # LangChain sends no reasoning back, yet each tool loop is one sequence.
    assert (metrics["trained/turns"], metrics["trained/sequences"]) == (6, 4)
    assert (metrics["history/rebuilt_turns"], metrics["parity/logprob_gap_max"]) == (0, 0)


async def test_editing_a_trajectorys_tools_changes_no_other_rollout(model):
    async def rollout():
        await init_chat_model(max_tokens=1).bind_tools([get_weather]).ainvoke("Hello!")
        return art.Trajectory()

    def city(trajectory):
        return trajectory.tools[0]["function"]["parameters"]["properties"]["city"]

    city(await wrap_rollout(model, rollout)())["type"] = "integer"
    assert city(await wrap_rollout(model, rollout)()) == {"type": "string"}


async def test_names_and_mistakes(model):
    async def rollout():
        assert init_chat_model(model.get_inference_name()).model_name == "errand@0"
        assert init_chat_model(timeout=5).root_async_client.timeout == 5
        assert init_chat_model(invoke_timeout=7).root_async_client.timeout == 7
        with pytest.raises(TypeError, match="takes a name"):
            init_chat_model(init_chat_model())
        with pytest.warns(UserWarning, match="gives errand, not gpt-4.1"):
            chat = init_chat_model("gpt-4.1", temperature=0)
        with pytest.raises(TypeError, match="base_url, configurable_fields"):
            init_chat_model(base_url="http://127.0.0.1:9", configurable_fields="any")
        with pytest.raises(ValueError, match="async"):
            chat.invoke("Hello!")
        await chat.ainvoke("Hello!")
        return art.Trajectory()

    assert (await wrap_rollout(model, rollout)()).messages()[-1]["content"] == GREETING
    with pytest.raises(RuntimeError, match="wrap_rollout"):
        init_chat_model()


async def test_own_choices_keep_their_records_outside_a_gather(model):
    async def rollout():
        return art.Trajectory(messages_and_choices=[await ask(model)])

    trajectory = await wrap_rollout(model, rollout)()
    assert [turn.ids for turn in trajectory._turns()] == [tuple(trajectory.messages_and_choices[0].token_ids)]


async def test_turn_rewards_of_the_current_trajectory_are_kept(model):
    async def rollout(finish):
        for reward in (1, 2):
            choice = await ask(model)
            art.current_trajectory().reward_turn(reward)
        return finish(choice)

    wrapped = wrap_rollout(model, rollout)
    assert (await wrapped(lambda _: art.Trajectory(turn_rewards=[0.5]))).turn_rewards == [1.5, 2]
    assert (await wrapped(lambda _: art.current_trajectory())).turn_rewards == [1, 2]
    with pytest.raises(ValueError, match="reward_turn on the trajectory that it returns"):
        await wrapped(lambda choice: art.Trajectory(messages_and_choices=[choice]))
