package peer

import (
	"context"
	"errors"
	"net/http"

	"github.com/valyala/fasthttp/fasthttpadaptor"

	"github.com/idemkv/idemkv"
	"github.com/idemkv/idemkv/idemhttp"
)

func openIdemHTTP(_ context.Context, dir string) (*Store, error) {
	eng, err := idemkv.Open(dir, idemkv.Options{})
	if err != nil {
		return nil, err
	}
	guard, err := idemhttp.New(eng, idemhttp.Options{Scope: func(r *http.Request) string { return r.Header.Get(headerScope) }})
	if err != nil {
		return nil, errors.Join(err, eng.Close())
	}
	service, err := listenHTTP()
	if err != nil {
		return nil, errors.Join(err, eng.Close())
	}
	mux := http.NewServeMux()
	mux.Handle("POST "+route, guard(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		w.Header().Set("Content-Type", contentType)
		w.WriteHeader(http.StatusCreated)
		_, _ = w.Write(service.effect(r.Header.Get(headerCall))) // the client reports a failure
	})))
	server := &http.Server{Handler: mux}
	go func() { _ = server.Serve(service.listener) }() // the client reports a failure
	service.shutdown = func() error { return errors.Join(server.Close(), eng.Close()) }
	return &Store{Contender: service, DataDir: dir, Preload: service.preloadThrough(fasthttpadaptor.NewFastHTTPHandler(mux))}, nil
}
