"""One conversation, with a scripted model and a shop that is thrown away afterwards."""

import contextlib
import tempfile

import order_system as shop
from assistant import orders

from toolrail import Agent
from toolrail.testing import ScriptedModel, call

SCRIPT = [
    call("track_parcel", order_id="D1003"),
    "快递公司暂时查不到。最近的记录是：台灯已离开苏州分拨中心。",
    call("cancel_order", order_id="D1002"),
    "龙井茶已经发货，不能取消了。",
    call("cancel_order", order_id="D1001"),
    "电饭煲的订单已取消，399 元将原路退回。",
]


def show(event):
    if event.type == "result":
        made = event.call
        print(f"    {made.tool} {made.args}: {made.status} {made.reason or ''}")
    elif event.type == "reply" and event.reply.text:
        print("助手：" + event.reply.text)


def main():
    with ScriptedModel(SCRIPT) as model, Agent(orders, model, on_event=show) as agent:
        for text in ("我的台灯到哪儿了？", "茶叶不要了。", "那把电饭煲取消吧。"):
            print("用户：" + text)
            for waiting in agent.run(text, thread="u1", context={"user_id": "u1"}).pending:
                print("主管批准了这笔退款。")
                agent.approve(waiting.id, by="主管")
    print("退款记录：", shop.refunds())


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        main()
