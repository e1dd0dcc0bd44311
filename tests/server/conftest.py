import contextlib

import pytest
from serving import KEYS, Client, Shop, serving


@pytest.fixture
def shop():
    return Shop()


@pytest.fixture
def serve(request, shop, tmp_path):
    """Starts a server of the shop, and gives a client for each named caller or one for nobody."""
    # A database that is made first is dropped last, when its servers have stopped.
    for name in {"db", "postgres_db"}.intersection(request.fixturenames):
        request.getfixturevalue(name)
    with contextlib.ExitStack() as stack:

        def start(*names, db=None, agents=None, **options):
            agents = agents or [shop.agent(db or tmp_path / "shop.db")]
            url = stack.enter_context(serving(*agents, **{"keys": KEYS if names else {}} | options))
            clients = [stack.enter_context(Client(url, name)) for name in names or [None]]
            return clients if len(clients) > 1 else clients[0]

        yield start
        shop.go.set()
