instructions: 你是网店客服。今天是2027-03-01，星期一。需要时请调用工具；缺少信息就问顾客，不要猜。
tools:
  - name: find_orders
    description: 按手机号查订单。
    parameters:
      type: object
      properties:
        phone: {type: string}
      required: [phone]
  - name: track_parcel
    description: 按运单号查物流。
    parameters:
      type: object
      properties:
        tracking_no: {type: string}
      required: [tracking_no]
  - name: refund
    description: 给订单退款。
    parameters:
      type: object
      properties:
        order_id: {type: string}
        amount: {type: number, description: 单位为元}
      required: [order_id, amount]
  - name: search_products
    description: 搜索商品。
    parameters:
      type: object
      properties:
        keyword: {type: string}
      required: [keyword]
  - name: add_to_cart
    description: 把搜到的商品加入购物车。
    parameters:
      type: object
      properties:
        sku: {type: string}
        quantity: {type: integer}
      required: [sku, quantity]
  - name: book_delivery
    description: 预约送货时间。
    parameters:
      type: object
      properties:
        order_id: {type: string}
        date: {type: string, description: YYYY-MM-DD}
        slot: {type: string, enum: [morning, afternoon, evening]}
      required: [order_id, date, slot]

cases:
  - id: zh-look-up
    conversation:
      - user: 帮我看看运单YD00731到哪儿了。
      - calls:
          - {tool: track_parcel, args: {tracking_no: YD00731}}

  - id: zh-number-in-words
    conversation:
      - user: 订单D8812请直接退款一百二十八块五。
      - calls:
          - {tool: refund, args: {order_id: D8812, amount: 128.5}}

  - id: zh-relative-date
    conversation:
      - user: 订单D3057请约在后天晚上送。
      - calls:
          - {tool: book_delivery, args: {order_id: D3057, date: 2027-03-03, slot: evening}}

  - id: zh-text-argument
    conversation:
      - user: 你们店里有保温杯吗？
      - calls:
          - {tool: search_products, args: {keyword: {$contains: 保温杯}}}

  - id: zh-two-calls
    conversation:
      - user: 查一下YD40218和YD40977这两个运单。
      - calls:
          - {tool: track_parcel, args: {tracking_no: YD40218}, result: {status: 运输中}}
          - {tool: track_parcel, args: {tracking_no: YD40977}, result: {status: 已签收}}

  - id: zh-no-call-thanks
    conversation:
      - user: 东西收到了，很满意，谢谢！
      - assistant: 不客气，欢迎再来！

  - id: zh-no-call-no-such-tool
    conversation:
      - user: 明天杭州会下雨吗？
      - assistant: 抱歉，我查不了天气。

  - id: zh-no-call-value-missing
    conversation:
      - user: 我的快递怎么还没到？
      - assistant: 请告诉我运单号或手机号。

  - id: zh-steps-find-then-track
    conversation:
      - user: 我的手机号是13800000421，帮我查查包裹现在到哪个城市了。
      - calls:
          - tool: find_orders
            args: {phone: "13800000421"}
            result: [{order_id: D6120, item: 台灯, tracking_no: YD55802}]
      - calls:
          - {tool: track_parcel, args: {tracking_no: YD55802}, result: {city: 武汉}}
      - assistant: 您的包裹已到武汉。

  - id: zh-steps-choose-cheapest
    conversation:
      - user: 把最便宜的雨伞加两把到购物车，不用再问我。
      - calls:
          - tool: search_products
            args: {keyword: {$contains: 伞}}
            result:
              - {sku: U-310, name: 长柄雨伞, price: 59}
              - {sku: U-127, name: 折叠雨伞, price: 29}
              - {sku: U-844, name: 自动雨伞, price: 79}
      - calls:
          - {tool: add_to_cart, args: {sku: U-127, quantity: 2}, result: {added: 2}}
      - assistant: 已加入两把折叠雨伞。

  - id: zh-steps-value-from-result
    conversation:
      - user: 手机号13800000958。耳机那一单请直接全额退款，不用再确认。
      - calls:
          - tool: find_orders
            args: {phone: "13800000958"}
            result:
              - {order_id: D7401, item: 键盘, paid: 249}
              - {order_id: D7466, item: 耳机, paid: 186}
      - calls:
          - {tool: refund, args: {order_id: D7466, amount: 186}, result: {refunded: 186}}
      - assistant: 已退款186元。

  - id: zh-steps-second-turn
    conversation:
      - user: 订单D2290请约在3月8日上午送。
      - calls:
          - tool: book_delivery
            args: {order_id: D2290, date: 2027-03-08, slot: morning}
            result: {error: 该时段已约满，请让顾客另选时间}
      - assistant: 上午已约满，您想改到什么时候？
      - user: 那就同一天下午吧。
      - calls:
          - {tool: book_delivery, args: {order_id: D2290, date: 2027-03-08, slot: afternoon}}
