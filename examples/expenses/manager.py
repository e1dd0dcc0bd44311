"""The manager's side: `python manager.py` lists the inbox, and `python manager.py 1` accepts."""

import argparse
import os

import expense_books as books
from claims import claims

from toolrail import Agent, Model


def decide(agent, claim_id, *, decline=None):
    """Deliver the decision to the call that waits for it. `decline` is the reason to say no."""
    call_id = books.inbox()[claim_id]["call_id"]
    if decline:
        return agent.deliver(call_id, error=f"The manager declined: {decline}", by="manager")
    return agent.deliver(call_id, {"claim_id": claim_id}, by="manager")


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("claim", type=int, nargs="?", choices=books.inbox())
    parser.add_argument("--decline", metavar="REASON")
    args = parser.parse_args(argv)
    if args.claim is None:
        for claim in books.inbox().values():
            print("{claim_id}: {employee_id}, {purpose!r}, {eur:.2f} EUR".format(**claim))
        return
    if not os.environ.get("TOOLRAIL_MODEL"):
        parser.error("export TOOLRAIL_MODEL, as the model writes the outcome")
    model = Model(os.environ["TOOLRAIL_MODEL"], base_url=os.environ.get("TOOLRAIL_BASE_URL"))
    with Agent(claims, model) as agent:
        reply = decide(agent, args.claim, decline=args.decline)
    print(reply.output or reply.detail)


if __name__ == "__main__":
    main()
