"""How much a flow lifts a weak model: Toolrail beside `create_agent`, on the same tasks.

python benchmarks/lift.py --base-url http://localhost:11434/v1 --model ollama:smollm2
"""

import argparse
import itertools
import json
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from lift_tasks import Task

from toolrail import END, START, Agent, Before, Flow, Force, Model, Tool, ToolrailError

MAX_TOKENS = 120
MAX_REQUESTS = 12
INSTRUCTIONS = "You serve customers. Use the tools to do all that the user asks, then confirm it."


def flow_for(task: Task) -> Flow:
    """The task's rules: as a chain of forces, or as dependencies that must reach the last step."""
    identify, search, choose, add, pay = task.names
    item = task.trade.item
    edges = [
        Force(START, identify),
        Before(identify, choose, bind={"customer_id": "customer_id"}, consume=True),
        Before(search, choose, bind={item: f"[*].{item}"}, within="latest"),
        Before(choose, add, bind={"order_id": "order_id"}, consume=True),
        Force(add, pay, bind={"order_id": "order_id", "amount": "total"}),
        Force(pay, END),
    ]
    if is_chain(task):
        edges += itertools.starmap(Force, itertools.pairwise([identify, search, choose, add]))
    else:
        edges.append(Before(pay, END))
    tools = [
        Tool.from_schema(spec, handler, read_only=spec["name"] in (identify, search))
        for spec, handler in task.tools()
    ]
    return Flow(
        "lift", instructions=INSTRUCTIONS, tools=tools, edges=edges, max_rounds=MAX_REQUESTS
    )


def is_chain(task: Task) -> bool:
    return task.seed % 3 != 0


def with_toolrail(task: Task, options: argparse.Namespace) -> tuple[int, int]:
    model = Model(options.model, base_url=options.base_url, max_tokens=MAX_TOKENS, timeout=600)
    with Agent(flow_for(task), model, db=":memory:", context_tokens=8000) as agent:
        try:
            reply = agent.run(task.request)
        except ToolrailError as error:
            print(f"  {error}")
            return 0, 0
    if options.verbose:
        print(
            *(f"  {c.tool}({c.args}) {c.status}" for c in reply.calls),
            f"  {reply.text!r}",
            sep="\n",
        )
    return reply.usage.requests, reply.usage.total_tokens


def with_create_agent(task: Task, options: argparse.Namespace) -> tuple[int, int]:
    from langchain.agents import create_agent
    from langchain.agents.middleware import ModelCallLimitMiddleware
    from langchain_core.tools import StructuredTool
    from langchain_openai import ChatOpenAI

    identify, search, choose, add, pay = task.names
    rules = (
        f"{INSTRUCTIONS} Call these tools in order, one at a time, each once: 1. {identify}. "
        f"2. {search}. 3. {choose}, with the customer_id from {identify} and a {task.trade.item} "
        f"from {search}. 4. {add}, with the order_id from {choose}. 5. {pay}, with that order_id "
        f"and the total from {add}. Never invent an id. Do not stop before {pay} has succeeded."
    )
    tools = [
        StructuredTool(
            name=s["name"], description=s["description"], args_schema=s["parameters"], func=f
        )
        for s, f in task.tools()
    ]
    model = ChatOpenAI(
        model=Model(options.model, base_url=options.base_url).name,
        base_url=options.base_url,
        api_key="none",
        temperature=0.2,
        extra_body={"max_tokens": MAX_TOKENS},
    )
    limit = ModelCallLimitMiddleware(run_limit=MAX_REQUESTS)
    agent = create_agent(model, tools, system_prompt=rules, middleware=[limit])
    messages = agent.invoke({"messages": [("user", task.request)]})["messages"]
    usage = [m.usage_metadata for m in messages if getattr(m, "usage_metadata", None)]
    if options.verbose:
        print(
            *(f"  {m.type}: {getattr(m, 'tool_calls', '') or m.content}" for m in messages),
            sep="\n",
        )
    return len(usage), sum(one["total_tokens"] for one in usage)


SIDES = {"toolrail": with_toolrail, "create_agent": with_create_agent}


def score(side: str, options: argparse.Namespace, seed: int) -> dict[str, int]:
    task, started = Task(seed), time.monotonic()
    if options.verbose:
        print(task.request, task.wanted)
    requests, tokens = SIDES[side](task, options)
    row = {"tasks": 1, "completed": int(task.completed()), "right": int(task.right())}
    row |= {"against_a_rule": task.broken_rules, "requests": requests, "tokens": tokens}
    style = "chain" if is_chain(task) else "dependencies"
    print(side, seed, style, json.dumps(row), f"{time.monotonic() - started:.0f} s", flush=True)
    return row


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="ollama:smollm2")
    parser.add_argument("--base-url", required=True)
    parser.add_argument("--first-seed", type=int, default=1000, help="0 to 99 are for tuning")
    parser.add_argument("--tasks", type=int, default=30)
    parser.add_argument("--side", choices=SIDES, action="append")
    parser.add_argument("--jobs", type=int, default=1, help="tasks at once")
    parser.add_argument("--verbose", action="store_true")
    options = parser.parse_args()
    seeds = range(options.first_seed, options.first_seed + options.tasks)
    totals = {side: Counter() for side in options.side or SIDES}
    with ThreadPoolExecutor(options.jobs) as pool:
        for side, total in totals.items():
            for row in pool.map(partial(score, side, options), seeds):
                total.update(row)
    print(json.dumps(totals, indent=2))


if __name__ == "__main__":
    main()
