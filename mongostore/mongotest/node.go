package mongotest

import (
	"context"
	"fmt"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"time"

	"github.com/cenkalti/backoff/v7"
	"go.mongodb.org/mongo-driver/v2/bson"
	"go.mongodb.org/mongo-driver/v2/mongo"
	"go.mongodb.org/mongo-driver/v2/mongo/options"
)

// A Node is a mongod or a mongos. Its methods are for one goroutine at a time.
type Node struct {
	// Addr is the host and port, which stay the same through restarts.
	Addr string
	// Dir holds the node's files: its log as "mongo.log", and a directory for each database.
	Dir string
	// Client is connected to this node alone.
	Client *mongo.Client

	command []string
	process *os.Process
	ended   chan struct{}
}

// newNode starts a program on a free port, and does not wait for it.
func (c *Cluster) newNode(program string, args ...string) (*Node, error) {
	path, err := exec.LookPath(program)
	if err != nil {
		return nil, fmt.Errorf("%w: %w", ErrNotInstalled, err)
	}
	addr, err := c.freeAddr()
	if err != nil {
		return nil, err
	}
	_, port, _ := net.SplitHostPort(addr)
	n := &Node{Addr: addr, Dir: filepath.Join(c.dir, port)}
	if err := os.Mkdir(n.Dir, 0o700); err != nil {
		return nil, err
	}
	n.command = append([]string{
		path, "--bind_ip", "127.0.0.1", "--port", port, "--nounixsocket", "--logpath", filepath.Join(n.Dir, "mongo.log"), "--logappend",
		"--setParameter", "diagnosticDataCollectionEnabled=false", "--setParameter", "enableTestCommands=true",
	}, args...)
	if program == "mongod" {
		n.command = append(n.command, "--dbpath", n.Dir, "--directoryperdb", "--wiredTigerCacheSizeGB", fmt.Sprint(c.config.CacheGB))
	}
	if n.Client, err = mongo.Connect(options.Client().SetHosts([]string{addr}).SetDirect(true).SetServerSelectionTimeout(time.Second)); err != nil {
		return nil, err
	}
	c.nodes = append(c.nodes, n)
	return n, n.launch()
}

// freeAddr also avoids the ports of nodes that have yet to listen.
func (c *Cluster) freeAddr() (string, error) {
	for {
		listener, err := net.Listen("tcp", "127.0.0.1:0")
		if err != nil {
			return "", err
		}
		addr := listener.Addr().String()
		if err := listener.Close(); err != nil || !c.has(addr) {
			return addr, err
		}
	}
}

func (n *Node) launch() error {
	cmd := exec.Command(n.command[0], n.command[1:]...)
	cmd.SysProcAttr, cmd.Stderr = DieWithParent(), os.Stderr
	if err := cmd.Start(); err != nil {
		return err
	}
	ended := make(chan struct{})
	n.process, n.ended = cmd.Process, ended
	go func() {
		defer close(ended)
		_ = cmd.Wait() // it ends by being killed
	}()
	return nil
}

// Kill ends the process without warning, if it is running.
func (n *Node) Kill() {
	if n.process != nil {
		_ = n.process.Kill() // fails only if it has ended
		<-n.ended
	}
}

// Restart kills the process, starts it on the same files, and waits until it answers.
func (n *Node) Restart(ctx context.Context) error {
	n.Kill()
	if err := n.launch(); err != nil {
		return err
	}
	return n.insist(ctx, bson.M{"ping": 1})
}

// Pause freezes the process, and leaves its connections open.
func (n *Node) Pause() error { return pause(n.process) }

// Resume ends a Pause.
func (n *Node) Resume() error { return resume(n.process) }

// insist repeats a command on the database admin until it succeeds.
func (n *Node) insist(ctx context.Context, command any) error {
	return eventually(ctx, func() error {
		select {
		case <-n.ended:
			log, _ := os.ReadFile(filepath.Join(n.Dir, "mongo.log"))
			return backoff.Permanent(fmt.Errorf("%s has exited; its log ends with:\n%s", n.command[0], log[max(len(log)-4096, 0):]))
		default:
			return n.Client.Database("admin").RunCommand(ctx, command).Err()
		}
	})
}

// patience only ends a wait that would otherwise never end.
const patience = 2 * time.Minute

func eventually(ctx context.Context, try func() error) error {
	_, err := backoff.Retry(ctx, func() (struct{}, error) { return struct{}{}, try() },
		backoff.WithBackOff(backoff.NewConstantBackOff(100*time.Millisecond)), backoff.WithMaxElapsedTime(patience))
	return err
}
