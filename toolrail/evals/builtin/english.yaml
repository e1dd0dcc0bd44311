instructions: >-
  You work for a hotel. Today is Monday 2027-03-01. Use a tool when you need one, and never guess a
  value: ask the guest.
tools:
  - name: find_rooms
    description: List the free rooms for a stay, with their prices.
    parameters:
      type: object
      properties:
        arrival: {type: string, description: YYYY-MM-DD}
        nights: {type: integer}
      required: [arrival, nights]
  - name: reserve_room
    description: Reserve an offer that find_rooms listed.
    parameters:
      type: object
      properties:
        offer_id: {type: string}
        guest: {type: string, description: Full name}
      required: [offer_id, guest]
  - name: find_booking
    description: Find a guest's booking by email address.
    parameters:
      type: object
      properties:
        email: {type: string}
      required: [email]
  - name: cancel_booking
    description: Cancel a booking.
    parameters:
      type: object
      properties:
        booking_id: {type: string}
      required: [booking_id]
  - name: order_breakfast
    description: Send breakfast to a room.
    parameters:
      type: object
      properties:
        room: {type: integer}
        menu: {type: string, enum: [continental, cooked, vegan]}
        time: {type: string, description: "HH:MM, 24-hour"}
      required: [room, menu, time]

cases:
  - id: en-look-up
    conversation:
      - user: Do you have a booking under mira.holt@example.com?
      - calls:
          - {tool: find_booking, args: {email: mira.holt@example.com}}

  - id: en-date-and-number
    conversation:
      - user: What rooms are free for three nights from 12 April?
      - calls:
          - {tool: find_rooms, args: {arrival: 2027-04-12, nights: 3}}

  - id: en-relative-date
    conversation:
      - user: I arrive tomorrow and stay one week. What is available?
      - calls:
          - {tool: find_rooms, args: {arrival: 2027-03-02, nights: 7}}

  - id: en-choice-and-time
    conversation:
      - user: Room 214 here. Breakfast at quarter past seven please, with no animal products at all.
      - calls:
          - {tool: order_breakfast, args: {room: 214, menu: vegan, time: "07:15"}}

  - id: en-two-calls
    conversation:
      - user: Please cancel bookings BK-2041 and BK-0077.
      - calls:
          - {tool: cancel_booking, args: {booking_id: BK-2041}, result: {cancelled: BK-2041}}
          - {tool: cancel_booking, args: {booking_id: BK-0077}, result: {cancelled: BK-0077}}

  - id: en-no-call-thanks
    conversation:
      - user: Thanks for a lovely stay. Goodbye!
      - assistant: You are welcome. Safe travels!

  - id: en-no-call-no-such-tool
    conversation:
      - user: Can you call me a taxi to the airport?
      - assistant: I can't order taxis, but the front desk can.

  - id: en-no-call-value-missing
    conversation:
      - user: I'd like to cancel my booking.
      - assistant: What is your booking id or email address?

  - id: en-steps-find-then-cancel
    conversation:
      - user: Cancel my booking, please. I'm sure, so no need to confirm. My email is t.okafor@example.com.
      - calls:
          - tool: find_booking
            args: {email: t.okafor@example.com}
            result: {booking_id: BK-5318, room: 108, arrival: 2027-03-20}
      - calls:
          - {tool: cancel_booking, args: {booking_id: BK-5318}, result: {cancelled: BK-5318}}
      - assistant: Your booking is cancelled.

  - id: en-steps-choose-cheapest
    conversation:
      - user: Reserve the cheapest room for two nights from 2027-05-04 for Lena Marsh. Just go ahead.
      - calls:
          - tool: find_rooms
            args: {arrival: 2027-05-04, nights: 2}
            result:
              - {offer_id: OF-71, kind: suite, price: 420}
              - {offer_id: OF-38, kind: single, price: 164}
              - {offer_id: OF-55, kind: double, price: 230}
      - calls:
          - tool: reserve_room
            args: {offer_id: OF-38, guest: {$like: Lena Marsh}}
            result: {booking_id: BK-9004}
      - assistant: The single room is reserved, as BK-9004.

  - id: en-steps-value-from-result
    conversation:
      - user: >-
          Send a cooked breakfast to my room at 08:30. I forget its number, but I booked as
          jo.vance@example.com.
      - calls:
          - tool: find_booking
            args: {email: jo.vance@example.com}
            result: {booking_id: BK-1260, room: 317, arrival: 2027-02-27}
      - calls:
          - tool: order_breakfast
            args: {room: 317, menu: cooked, time: "08:30"}
            result: {ordered: true}
      - assistant: It will be at room 317 at 08:30.

  - id: en-steps-second-turn
    conversation:
      - user: What is free for two nights from 2027-06-10?
      - calls:
          - tool: find_rooms
            args: {arrival: 2027-06-10, nights: 2}
            result: []
      - assistant: Nothing is free on those dates.
      - user: Try arriving one day later, for the same number of nights.
      - calls:
          - {tool: find_rooms, args: {arrival: 2027-06-11, nights: 2}}
