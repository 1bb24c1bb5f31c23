package main

import (
	"context"
	"encoding/json"
	"os"
	"os/exec"
	"syscall"

	"github.com/idemkv/idemkv/bench/peers/internal/peer"
	"github.com/idemkv/idemkv/bench/peers/internal/report"
	"github.com/idemkv/idemkv/bench/peers/internal/trial"
)

// orderVariable holds an order in the environment of the process that carries it out.
const orderVariable = "IDEMKV_PEERS_ORDER"

type order struct {
	Peer  string
	Sizes report.Sizes
}

// runIsolated measures a peer in a new process, so that it inherits no other's
// heap or background work.
func runIsolated(ctx context.Context, o order) (measured report.Peer, err error) {
	self, err := os.Executable()
	if err != nil {
		return measured, err
	}
	encoded, err := json.Marshal(o)
	if err != nil {
		return measured, err
	}
	// The process's files go where they can be removed even if it is interrupted.
	scratch, err := os.MkdirTemp("", "peers")
	if err != nil {
		return measured, err
	}
	defer os.RemoveAll(scratch)
	if err := os.Chmod(scratch, 0o711); err != nil { // under root, PostgreSQL runs as another user
		return measured, err
	}
	syscall.Sync() // so that this peer's syncs do not wait for the last one's writes

	child := exec.CommandContext(ctx, self)
	child.Env = append(os.Environ(), orderVariable+"="+string(encoded), "TMPDIR="+scratch)
	child.Stderr, child.SysProcAttr = os.Stderr, &syscall.SysProcAttr{Pdeathsig: syscall.SIGKILL}
	answer, err := child.Output()
	if err != nil {
		return measured, err
	}
	err = json.Unmarshal(answer, &measured)
	return measured, err
}

// carryOut is the other side of runIsolated.
func carryOut(ctx context.Context, encoded string) error {
	var o order
	if err := json.Unmarshal([]byte(encoded), &o); err != nil {
		return err
	}
	p, err := peer.Find(o.Peer)
	if err != nil {
		return err
	}
	measured, err := trial.Run(ctx, p, o.Sizes)
	if err != nil {
		return err
	}
	return json.NewEncoder(os.Stdout).Encode(measured)
}
