package main

import (
	"context"
	"errors"
	"log"
	"time"

	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"

	"github.com/idemkv/idemkv"
)

// A queue is a stream of order IDs, with a durable consumer. It delivers each at least once.
type queue struct {
	js         jetstream.JetStream
	consumer   jetstream.Consumer
	name       string
	retryAfter time.Duration
}

func openQueue(ctx context.Context, url, name string, retryAfter time.Duration) (*queue, error) {
	conn, err := nats.Connect(url)
	if err != nil {
		return nil, err
	}
	q := &queue{name: name, retryAfter: retryAfter}
	if q.js, err = jetstream.New(conn); err == nil {
		_, err = q.js.CreateOrUpdateStream(ctx, jetstream.StreamConfig{Name: name, MaxAge: messageLife})
	}
	if err == nil {
		q.consumer, err = q.js.CreateOrUpdateConsumer(ctx, name, jetstream.ConsumerConfig{Durable: "fulfil", AckWait: retryAfter})
	}
	if err != nil {
		conn.Close()
		return nil, err
	}
	return q, nil
}

func (q *queue) close() { q.js.Conn().Close() }

func (q *queue) publish(ctx context.Context, order string) error {
	_, err := q.js.Publish(ctx, q.name, []byte(order))
	return err
}

// deliver hands the next order to fulfil, if one comes within a second, and tells the server what became of it.
func (q *queue) deliver(ctx context.Context, fulfil func(context.Context, string) (receipt, error)) error {
	msg, err := q.consumer.Next(jetstream.FetchMaxWait(time.Second))
	if errors.Is(err, nats.ErrTimeout) {
		return nil
	} else if err != nil {
		return err
	}
	switch _, err := fulfil(ctx, string(msg.Data())); {
	case err == nil:
		log.Print("an order is fulfilled")
		return msg.DoubleAck(ctx)
	case errors.Is(err, idemkv.ErrFailed), errors.Is(err, idemkv.ErrInvalid), errors.Is(err, idemkv.ErrTooLarge):
		log.Print("an order is refused for good: ", err)
		return msg.Term()
	default:
		// The store holds no payload, so only a later delivery can resume the order.
		log.Print("an order will be delivered again: ", err)
		return msg.NakWithDelay(q.retryAfter)
	}
}
