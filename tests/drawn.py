"""Flows that are hard to draw."""

from itertools import pairwise

from toolrail import (
    ANY,
    CONTEXT,
    END,
    START,
    Approve,
    Before,
    Check,
    Flow,
    Force,
    Limit,
    Tool,
    Undo,
)

MARKUP = "<img src=x onerror=alert(1)>\"']]>&amp;\\N`*b*`|#35;"


def named(name, *arguments, **options):
    properties = {argument: {"type": "string"} for argument in arguments}
    spec = {
        "name": name,
        "description": f"Does {name}.",
        "parameters": {"type": "object", "properties": properties},
    }
    return Tool.from_schema(spec, lambda **given: {"id": "K1", **given}, **options)


def in_stock(call, history):
    return None


def chinese():
    reads = [named(name, "订单号", read_only=True) for name in ("查询", "汇总")]
    return Flow(
        "退款流程",
        tools=[*reads, *(named(name, "订单号") for name in ("冻结库存", "发起退款", "释放库存"))],
        edges=[
            Force(START, "查询"),
            Before("查询", "冻结库存", match="订单号"),
            Force("冻结库存", "发起退款", bind={"订单号": "id"}),
            Undo("冻结库存", "释放库存", bind={"订单号": "id"}, if_fails="发起退款"),
            Before("汇总", END, after="发起退款"),
        ],
        guards=[Approve("发起退款")],
    )


def forty():
    """A shop's whole help desk."""
    public = "list_stores opening_hours search_products size_guide shipping_rates read_faq"
    account = (
        "get_profile list_addresses list_cards loyalty_points list_vouchers list_invoices "
        "get_wishlist list_reviews"
    )
    changes = "update_email update_phone add_address close_account subscribe unsubscribe"
    on_order = "track_parcel change_address cancel_order request_return add_note"
    others = (
        "send_code verify_code create_cart add_item apply_voucher reserve_stock take_payment "
        "release_stock confirm_order print_label refund escalate"
    )
    reads = f"{public} {account} find_by_email find_by_phone get_order".split()
    tools = [named(name, "id", read_only=True) for name in reads]
    tools += [named(name, "id") for name in f"{changes} {on_order} {others}".split()]
    same = {"bind": {"id": "id"}}
    edges = [
        Before(["find_by_email", "find_by_phone"], "send_code", **same),
        Force("send_code", "verify_code", may_ask=True),
        *(Before("verify_code", name) for name in f"{account} {changes}".split()),
        Before("verify_code", "get_order"),
        *(Before("get_order", name, match="id") for name in on_order.split()),
        Force("request_return", "print_label", **same),
        Force("cancel_order", "refund", when=lambda call, history: call.result["paid"], **same),
        Force("refund", "escalate", when=lambda call, history: call.result["total"] > 500),
        Before("verify_code", "create_cart"),
        *(Before("create_cart", name, **same) for name in ("add_item", "apply_voucher")),
        Before("add_item", "reserve_stock", within="latest"),
        Force("reserve_stock", "take_payment", **same),
        Force("take_payment", "confirm_order", **same),
        Undo("reserve_stock", "release_stock", if_fails="take_payment", **same),
    ]
    guards = [
        Approve("close_account"),
        Approve("refund", when=lambda call, history: call.args["id"].startswith("B2B")),
        Check("add_item", in_stock),
        Limit("send_code", per_thread=3),
    ]
    return Flow("help desk", tools=tools, edges=edges, guards=guards)


def marked_up():
    names = ["load[0]", "end", "查询", "汇总", MARKUP]
    return Flow(
        MARKUP,
        tools=[named(name, MARKUP) for name in names],
        edges=[Before(a, b, match=MARKUP) for a, b in pairwise(names)],
    )


def orders():
    """Items, a fallback, the caller's context, a sub-flow and a handover."""
    refunds = Flow(
        "refunds",
        tools=[named("find_payment", "id", read_only=True), named("refund", "id")],
        edges=[Before("find_payment", "refund", bind={"id": "id"}, consume=True)],
        guards=[Approve("refund")],
    )
    tools = [named("read_order", "customer", read_only=True), named("reserve", "sku")]
    tools += [named("charge", "id"), named("invoice", "id"), refunds.as_tool()]
    tools.append(Flow("complaints").as_tool(handover=True))
    edges = [
        Before(CONTEXT, ANY, bind={"customer": "caller"}),
        Force("read_order", "reserve", bind={"sku": "lines[*].sku"}, each=True, concurrency=4),
        Force("read_order", "charge", bind={"id": "id"}),
        Force("charge", "invoice", on="failure", bind={"id": "id"}),
    ]
    return Flow("orders", tools=tools, edges=edges)
