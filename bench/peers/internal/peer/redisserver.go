package peer

import (
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"syscall"
	"time"

	"github.com/cenkalti/backoff/v7"
	"github.com/redis/rueidis"
)

// A redisServer is a private Redis and a client of it.
type redisServer struct {
	process *exec.Cmd
	client  rueidis.Client
}

func startRedis(ctx context.Context, dir string) (*redisServer, error) {
	binary, err := exec.LookPath("redis-server")
	if err != nil {
		return nil, fmt.Errorf("%w: redis-server is not installed: run `apt-get install redis-server`", ErrNotInstalled)
	}
	socket, log := filepath.Join(dir, "socket"), filepath.Join(dir, "log")
	s := &redisServer{process: exec.Command(binary,
		"--port", "0", "--unixsocket", socket, "--dir", dir, "--logfile", log,
		"--appendonly", "yes", "--appendfsync", "always", "--save", "", "--auto-aof-rewrite-percentage", "0")}
	s.process.SysProcAttr = &syscall.SysProcAttr{Pdeathsig: syscall.SIGKILL}
	if err := s.process.Start(); err != nil {
		return nil, err
	}
	s.client, err = poll(ctx, 20*time.Second, func() (rueidis.Client, error) {
		return rueidis.NewClient(rueidis.ClientOption{
			InitAddress: []string{socket}, ForceSingleClient: true, DisableCache: true,
			DialCtxFn: func(ctx context.Context, path string, dialer *net.Dialer, _ *tls.Config) (net.Conn, error) {
				return dialer.DialContext(ctx, "unix", path)
			},
		})
	})
	if err != nil {
		s.kill()
		said, _ := os.ReadFile(log) // the error stands without it
		return nil, fmt.Errorf("redis-server is not ready: %w\n%s", err, said)
	}
	return s, nil
}

func poll[T any](ctx context.Context, patience time.Duration, try func() (T, error)) (T, error) {
	return backoff.Retry(ctx, try, backoff.WithBackOff(backoff.NewConstantBackOff(20*time.Millisecond)), backoff.WithMaxElapsedTime(patience))
}

// info returns one field of the INFO command.
func (s *redisServer) info(ctx context.Context, field string) (string, error) {
	text, err := s.client.Do(ctx, s.client.B().Info().Build()).ToString()
	_, rest, _ := strings.Cut(text, "\n"+field+":")
	value, _, _ := strings.Cut(rest, "\r")
	return value, err
}

// rewriteLog shrinks the append-only file to the live records.
func (s *redisServer) rewriteLog(ctx context.Context) error {
	if err := s.client.Do(ctx, s.client.B().Bgrewriteaof().Build()).Error(); err != nil {
		return err
	}
	status, err := poll(ctx, 10*time.Minute, func() (string, error) {
		if running, err := s.info(ctx, "aof_rewrite_in_progress"); running != "0" {
			return "", errors.Join(errors.New("the rewrite has not ended"), err)
		}
		return s.info(ctx, "aof_last_bgrewrite_status")
	})
	if err == nil && status != "ok" {
		return fmt.Errorf("the rewrite ended with status %q", status)
	}
	return err
}

func (s *redisServer) kill() {
	_ = s.process.Process.Kill() // fails only if it has ended
	_ = s.process.Wait()         // reports the kill
}

func (s *redisServer) Close() error {
	s.client.Close()
	s.kill()
	return nil
}
