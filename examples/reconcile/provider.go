package main

import (
	"errors"
	"fmt"
)

var (
	errTimeout        = errors.New("provider timed out")
	errNoSuchTransfer = errors.New("no such transfer")
)

type transfer struct {
	ID, Order string
	Declined  bool
}

// A provider stands for a payment provider that does not deduplicate. While it
// is down, it never answers, but acts on some requests all the same.
type provider struct {
	down      bool
	transfers []transfer
}

func (p *provider) send(order string) (transfer, error) {
	t := transfer{ID: fmt.Sprint("tr_", len(p.transfers)+1), Order: order, Declined: order == declinedOrder}
	if !p.down || order != lostOrder {
		p.transfers = append(p.transfers, t)
	}
	if p.down {
		return transfer{}, errTimeout
	}
	return t, nil
}

func (p *provider) lookUp(order string) (transfer, error) {
	if p.down {
		return transfer{}, errTimeout
	}
	for _, t := range p.transfers {
		if t.Order == order {
			return t, nil
		}
	}
	return transfer{}, errNoSuchTransfer
}
