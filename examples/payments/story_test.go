package main

import (
	"bufio"
	"encoding/json"
	"fmt"
	"io"
	"net/http"
	"os"
	"os/exec"
	"regexp"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/idemkv/idemkv/idemhttp"
)

const asServer = "PAYMENTS_TEST_SERVER"

// TestMain lets the test binary be the server, so that there is a process to kill.
func TestMain(m *testing.M) {
	if os.Getenv(asServer) != "" {
		main()
		return
	}
	os.Exit(m.Run())
}

type server struct {
	*testing.T
	url  string
	kill func()
}

func start(t *testing.T, dir, bankDelay string) server {
	cmd := exec.Command(os.Args[0], "-port", "0", "-dir", dir, "-bank-delay", bankDelay, "-lease", "1s")
	cmd.Env, cmd.Stderr = append(os.Environ(), asServer+"=1"), os.Stderr
	stdout, err := cmd.StdoutPipe()
	require.NoError(t, err)
	require.NoError(t, cmd.Start())
	kill := func() { _ = cmd.Process.Kill(); _ = cmd.Wait() }
	t.Cleanup(kill)
	line, err := bufio.NewReader(stdout).ReadString('\n')
	require.NoError(t, err)
	return server{t, regexp.MustCompile(`http://[^,]+`).FindString(line), kill}
}

// A reply has status zero if the server did not answer.
type reply struct {
	status   int
	replayed bool
	body     string
}

func (s server) call(method, path, key, body string) reply {
	req, err := http.NewRequestWithContext(s.Context(), method, s.url+path, strings.NewReader(body))
	assert.NoError(s, err)
	req.SetBasicAuth("shop", "demo")
	req.Header.Set("Content-Type", "application/json")
	if key != "" {
		req.Header.Set(idemhttp.HeaderKey, key)
	}
	resp, err := (&http.Client{Transport: &idemhttp.Transport{}}).Do(req)
	if err != nil {
		return reply{}
	}
	defer resp.Body.Close()
	text, err := io.ReadAll(resp.Body)
	assert.NoError(s, err)
	return reply{resp.StatusCode, idemhttp.Replayed(resp), string(text)}
}

func (s server) loans() (loans []entry) {
	assert.NoError(s, json.Unmarshal([]byte(s.call(http.MethodGet, "/v1/loans", "", "").body), &loans))
	return loans
}

func TestStory(t *testing.T) {
	dir := t.TempDir()
	s := start(t, dir, "300ms")
	created := s.call(http.MethodPost, "/v1/customers", "customer-1", `{"name":"Corner Bakery"}`)
	var customer entry
	require.NoError(t, json.Unmarshal([]byte(created.body), &customer))
	assert.Equal(t, reply{201, true, created.body}, s.call(http.MethodPost, "/v1/customers", "customer-1", `{"name":"Other"}`))
	lend := func(n, amount int) reply {
		body := fmt.Sprintf(`{"customer":%q,"amount":%d,"reference":"order-%d"}`, customer.ID, amount, n)
		return s.call(http.MethodPost, "/v1/loans", fmt.Sprint("loan-", n), body)
	}

	// A replay and a conflict.
	first := lend(1, 50000)
	assert.Equal(t, reply{201, false, first.body}, first)
	assert.Equal(t, reply{201, true, first.body}, lend(1, 50000))
	assert.Equal(t, http.StatusUnprocessableEntity, lend(1, 90000).status)

	// A concurrent duplicate.
	other := make(chan reply)
	go func() { other <- lend(2, 20000) }()
	mine := lend(2, 20000)
	assert.Equal(t, reply{201, !mine.replayed, mine.body}, <-other)
	assert.Len(t, s.loans(), 2)

	// A crash after the payout and before the response.
	s.kill()
	s = start(t, dir, "1h")
	go func() { other <- lend(3, 70000) }()
	require.Eventually(t, func() bool { return len(s.loans()) == 3 }, time.Minute, 5*time.Millisecond)
	s.kill()
	assert.Zero(t, <-other)

	s = start(t, dir, "0s")
	unknown := lend(3, 70000)
	assert.Equal(t, http.StatusConflict, unknown.status)
	assert.Contains(t, unknown.body, idemhttp.CodeOutcomeUnknown)
	assert.Contains(t, s.call(http.MethodGet, "/v1/requests?reference=order-3", "", "").body, `"state":"indeterminate"`)
	assert.JSONEq(t, `{"completed":1,"voided":0}`, s.call(http.MethodPost, "/v1/reconcile", "", "").body)

	recovered := lend(3, 70000)
	assert.Equal(t, reply{201, true, recovered.body}, recovered)
	var loan entry
	require.NoError(t, json.Unmarshal([]byte(recovered.body), &loan))
	assert.EqualValues(t, 70000, loan.Amount)
	assert.Contains(t, s.loans(), loan)
	assert.Len(t, s.loans(), 3)
	assert.Equal(t, reply{201, true, first.body}, lend(1, 50000))
}

func TestBodiesAsEditorsSaveThem(t *testing.T) {
	req, err := parse[customerRequest]([]byte("\ufeff{\r\n\t\"name\": \"Café\"\r\n}\r\n"))
	require.NoError(t, err)
	assert.Equal(t, "Café", req.Name)
	for _, body := range []string{"{\"name\":\"Caf\xe9\"}", "{\x00}\x00"} {
		_, err = parse[customerRequest]([]byte(body))
		assert.ErrorContains(t, err, "UTF-8")
	}
}

func TestReadmeTellsHowToChooseThePort(t *testing.T) {
	readme, err := os.ReadFile("README.md")
	require.NoError(t, err)
	require.Contains(t, string(readme), "-port")
}
