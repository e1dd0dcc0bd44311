"""Random flows, tools that record what happens to them, and a model that won't behave."""

import asyncio
import json
import random
from dataclasses import dataclass, field

from loopback import request_problems

import toolrail
from toolrail import Approve, Before, Check, Flow, FlowError, Force, Limit, ToolContext, ToolError
from toolrail.models.exchange import Completion, RawCall

ROUNDS = 8


@dataclass(eq=False)
class Rule:
    """An edge or a guard as plain data, from which both the flow and the oracle are made."""

    kind: str
    target: str
    sources: tuple = ()
    within: str = "thread"
    match: bool = False
    bind: str | None = None
    consume: bool = False
    after: str | None = None
    when: bool = False
    may_ask: bool = False
    every_turn: bool = False
    span: str = ""
    cap: int = 0
    if_fails: tuple = ()

    def __repr__(self):
        return str({name: value for name, value in vars(self).items() if value})


@dataclass(eq=False)
class Ran:
    """One run of a tool, as the tool saw it."""

    tool: str
    args: dict
    key: str = field(repr=False)
    outcome: str = "running"
    result: dict | None = None


def declared(rule):
    """The rule in Toolrail's terms."""
    target = getattr(toolrail, rule.target) if rule.target.isupper() else rule.target
    sources = [toolrail.START if name == "START" else name for name in rule.sources]
    bind = {"ref": rule.bind} if rule.bind else None
    match rule.kind:
        case "before":
            options = {n: getattr(rule, n) for n in ("within", "consume", "after", "may_ask")}
            return Before(
                sources, target, bind=bind, match="key" if rule.match else None, **options
            )
        case "force":
            when = (lambda call, _: call.result["flag"]) if rule.when else None
            options = {"may_ask": rule.may_ask, "every_turn": rule.every_turn}
            return Force(sources[0], target, bind=bind, when=when, **options)
        case "undo":
            return toolrail.Undo(sources[0], target, bind=bind, if_fails=list(rule.if_fails))
        case "limit":
            return Limit(target, **{rule.span: rule.cap})
        case "approve":
            return Approve(target, when=(lambda c, _: c.args["key"] != "a") if rule.when else None)
    if sources:
        return Check(target, lambda _, history: None if history.results(sources[0]) else "Not yet.")
    return Check(target, lambda call, _: {"a": None, "b": "Not b."}[call.args["key"]])


def random_edges(rng, names, keyed):
    def maybe(chance=0.3):
        return rng.random() < chance

    def path():
        return rng.choice([None, None, "ref", "ref", "refs[*]"])

    for place, name in enumerate(names[1:], 1):
        for _ in range(rng.choice([0, 0, 1, 1, 1, 2])):
            sources = tuple(rng.sample(names[:place], 2 if place > 1 and maybe() else 1))
            within = rng.choice(["thread", "thread", "turn", "latest"])
            match = keyed.issuperset([name, *sources]) and maybe(0.4)
            yield Rule("before", name, sources, within, match, path(), consume=maybe())
    free = rng.sample(names, len(names))
    for name in names:
        if maybe(0.25) and free[-1] != name:
            yield Rule("force", free.pop(), (name,), bind=path(), when=maybe(), may_ask=maybe())
        elif maybe(0.1):
            yield Rule("force", "END", (name,), when=maybe())
    if maybe():
        first = rng.choice([*free[-1:], "ANY"])
        yield Rule("force", first, ("START",), may_ask=maybe(), every_turn=maybe(0.5))
    if maybe():
        owed, after = rng.sample(names, 2)
        yield Rule("before", "END", (owed,), after=after if maybe(0.5) else None, may_ask=maybe())


def random_guards(rng, names, keyed, people):
    for place, name in enumerate(names):
        if rng.random() < 0.25:
            span = rng.choice(["per_turn", "per_thread", "in_a_row"])
            yield Rule("limit", name, span=span, cap=rng.randint(1, 3))
        if name in keyed and rng.random() < 0.15:
            yield Rule("check", name)
        if place and rng.random() < 0.1:
            yield Rule("check", name, (rng.choice(names[:place]),))
        if people and rng.random() < 0.25:
            yield Rule("approve", name, when=name in keyed and rng.random() < 0.5)


class World:
    """A random flow, and the log of all that its tools, its model and its people did."""

    def __init__(self, seed, *, people):
        self.rng = rng = random.Random(seed)
        self.log, self.refs, self.requests, self.people = [], [], 0, people
        while True:
            names = [f"t{n}" for n in range(rng.randint(3, 6))]
            self.kinds = {
                n: rng.choice(["read_only", "idempotent", "effect", "effect"]) for n in names
            }
            self.keyed = {name for name in names if rng.random() < 0.6}
            self.rules = [*random_edges(rng, names, self.keyed)]
            self.rules += random_guards(rng, names, self.keyed, people)
            for place, name in enumerate(names[:-1] if people else ()):
                if self.kinds[name] == "effect" and rng.random() < 0.7:
                    self.kinds[f"undo_{name}"] = "effect"
                    later = tuple(names[place + 1 :][: rng.randint(1, 3)])
                    self.rules.append(
                        Rule("undo", f"undo_{name}", (name,), bind="ref", if_fails=later)
                    )
            self.frailty = {name: rng.choice([0, 0.15, 0.3, 0.8]) for name in self.kinds}
            try:
                self.flow(self.rules)
            except FlowError:
                continue
            return

    def flow(self, rules):
        edges = [rule for rule in rules if rule.kind in ("before", "force", "undo")]
        return Flow(
            "random",
            tools=[self.tool(name) for name in self.kinds],
            edges=[declared(rule) for rule in edges],
            guards=[declared(rule) for rule in rules if rule not in edges],
            max_rounds=ROUNDS,
        )

    def parameters(self, name):
        bound = any(rule.bind and rule.target == name for rule in self.rules)
        return ["key"] * (name in self.keyed) + ["ref"] * bound

    def tool(self, name):
        async def bare(context: ToolContext):
            return await self.work(name, context)

        async def keyed(context: ToolContext, key: str):
            return await self.work(name, context, key=key)

        async def bound(context: ToolContext, ref: str):
            return await self.work(name, context, ref=ref)

        async def both(context: ToolContext, key: str, ref: str):
            return await self.work(name, context, key=key, ref=ref)

        shapes = {"": bare, "key": keyed, "ref": bound, "keyref": both}
        kind = {} if self.kinds[name] == "effect" else {self.kinds[name]: True}
        return toolrail.tool(name=name, **kind)(shapes["".join(self.parameters(name))])

    def result(self):
        refs = [f"r{len(self.refs) + n}" for n in range(self.rng.choice([1, 2, 2, 2, 3, 3]))]
        self.refs += refs
        return {"ref": refs[0], "refs": refs[1:], "flag": self.rng.random() < 0.6}

    async def work(self, name, context, **args):
        ran = Ran(name, args, context.idempotency_key)
        self.log.append(("start", ran))
        await asyncio.sleep(0)
        self.log.append(("end", ran))
        if self.rng.random() >= self.frailty[name]:
            ran.outcome, ran.result = "ok", self.result()
            return ran.result
        how = self.rng.choice(["returned", "returned", "error", "error", "final", "final", "crash"])
        ran.outcome = "final" if how == "final" else "failed"
        if how == "returned":
            return self.result() | {"error": "Out of stock."}
        if how != "crash":
            raise ToolError("It did not work.", final=how == "final")
        if self.kinds[name] == "effect":
            ran.outcome = "unknown"
        raise ConnectionError("The line dropped.")


class UnrulyModel:
    """Obeys often enough to get deep into a flow, and otherwise does anything."""

    max_tokens = None

    def __init__(self, world):
        self.world, self.rng = world, world.rng
        self.talkative = self.rng.choice([0, 0.1, 0.25])
        self.last = RawCall("t0", "{}")

    async def aclose(self):
        pass

    async def complete(self, request, on_text=None):
        self.world.requests += 1
        assert self.world.requests <= ROUNDS, "loop: the model is asked past the limit"
        body = {"messages": request.messages} | ({"tools": request.tools} if request.tools else {})
        assert request_problems(body) == []
        assert request.tools or not request.force
        rng = self.rng
        if rng.random() < self.talkative:
            return Completion(text=rng.choice(["Done.", "Done.", "Which one?", ""]))
        offered = {t["function"]["name"]: t["function"]["parameters"] for t in request.tools}
        made = tuple(self.call(offered) for _ in range(rng.choice([1, 1, 1, 2, 3, 5])))
        if rng.random() < 0.04:
            cut = (RawCall(call.name, '{"key": "cut off"}') for call in made)
            return Completion(calls=tuple(cut), cut_off=True)
        return Completion(text=rng.choice(["", "On it."]), calls=made)

    def call(self, offered):
        rng, world = self.rng, self.world
        if rng.random() < 0.1:
            return self.note(self.last)
        name = rng.choice(list(offered if offered and rng.random() < 0.65 else world.kinds))
        if name.startswith("undo_") and rng.random() < 0.8:
            name = rng.choice([other for other in offered if "undo_" not in other] or [name])
        if rng.random() < 0.04:
            return RawCall(rng.choice(["nothing", "", "no such.tool"]), "{}")
        if rng.random() < 0.05:
            return self.note(RawCall(name, rng.choice(['{"key": "cut off', "[1]", '{"key": {}}'])))
        args = {"key": rng.choice("aaabbc")} if name in world.keyed else {}
        if "ref" in world.parameters(name) and rng.random() < 0.85:
            shown = offered.get(name, {}).get("properties", {}).get("ref", {}).get("enum")
            wild = [*world.refs[-8:], "invented"]
            args["ref"] = rng.choice(shown if shown and rng.random() < 0.6 else wild)
        self.last = RawCall(name, json.dumps(args))
        return self.note(self.last)

    def note(self, call):
        # The only tool on offer that is not the flow's own reports that the user withdrew.
        if call.name not in self.world.kinds:
            self.world.log.append(("withdraw", None))
        return call
