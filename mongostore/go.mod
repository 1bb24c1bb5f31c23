module github.com/idemkv/idemkv/mongostore

go 1.27.0

require (
	github.com/cenkalti/backoff/v7 v7.1.5
	github.com/idemkv/idemkv v0.0.0-20270107151207-25607c6563bb
	github.com/stretchr/testify v1.12.1
	go.mongodb.org/mongo-driver/v2 v2.11.0
	golang.org/x/sync v0.25.0
)

require (
	github.com/klauspost/compress v1.21.1 // indirect
	github.com/xdg-go/scram v1.4.0 // indirect
	github.com/xdg-go/stringprep v1.0.4 // indirect
	github.com/youmark/pkcs8 v0.0.0-20240726163527-a2c0da244d78 // indirect
	go.yaml.in/yaml/v3 v3.0.6 // indirect
	golang.org/x/crypto v0.55.0 // indirect
	golang.org/x/net v0.58.0 // indirect
	golang.org/x/text v0.45.0 // indirect
)

replace github.com/idemkv/idemkv => ../
