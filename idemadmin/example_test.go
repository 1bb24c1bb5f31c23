package idemadmin_test

import (
	"crypto/rand"
	"fmt"
	"log"
	"net/http"
	"net/http/httptest"
	"os"

	"github.com/idemkv/idemkv"
	"github.com/idemkv/idemkv/idemadmin"
)

func Example() {
	dir, _ := os.MkdirTemp("", "idemkv")
	defer os.RemoveAll(dir)
	store, err := idemkv.Open(dir, idemkv.Options{})
	if err != nil {
		log.Fatal(err)
	}
	defer store.Close()

	supportToken, onCallToken := rand.Text(), rand.Text() // in a service, from its secrets
	authorize, err := idemadmin.BearerTokens(
		idemadmin.Credential{Actor: "support", Token: supportToken, Access: []idemadmin.Access{idemadmin.Read}},
		idemadmin.Credential{Actor: "on-call", Token: onCallToken, Access: []idemadmin.Access{idemadmin.Read, idemadmin.Change}},
	)
	if err != nil {
		log.Fatal(err)
	}
	handler, err := idemadmin.New(store, idemadmin.Options{Authorize: authorize})
	if err != nil {
		log.Fatal(err)
	}
	mux := http.NewServeMux()
	mux.Handle("/admin/idemkv/", handler)

	for _, verb := range []string{"unresolved", "backup"} {
		w, r := httptest.NewRecorder(), httptest.NewRequest(http.MethodPost, "/admin/idemkv/"+verb, nil)
		r.Header.Set("Authorization", "Bearer "+supportToken)
		mux.ServeHTTP(w, r)
		fmt.Println(verb, w.Code)
	}
	// Output:
	// unresolved 200
	// backup 403
}
