package idemprom_test

import (
	"fmt"
	"log"
	"os"

	"github.com/prometheus/client_golang/prometheus"

	"github.com/idemkv/idemkv"
	"github.com/idemkv/idemkv/idemprom"
)

func ExampleNewCollector() {
	dir, _ := os.MkdirTemp("", "idemkv")
	defer os.RemoveAll(dir)
	store, err := idemkv.Open(dir, idemkv.Options{})
	if err != nil {
		log.Fatal(err)
	}
	defer store.Close()

	registry := prometheus.NewRegistry() // serve it with promhttp.HandlerFor
	registry.MustRegister(idemprom.NewCollector(store))

	families, _ := registry.Gather()
	for _, family := range families {
		if family.GetName() == "idemkv_up" {
			fmt.Println(family.GetName(), family.GetMetric()[0].GetGauge().GetValue())
		}
	}
	// Output: idemkv_up 1
}
