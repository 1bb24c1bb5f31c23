// Gen compiles pay.proto and runs the plugins on it, so that nobody needs protoc.
package main

import (
	"bytes"
	"context"
	"errors"
	"log"
	"os"
	"os/exec"
	"path/filepath"

	"github.com/bufbuild/protocompile"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/reflect/protodesc"
	"google.golang.org/protobuf/types/pluginpb"
)

var plugins = []string{
	"google.golang.org/protobuf/cmd/protoc-gen-go",
	"google.golang.org/grpc/cmd/protoc-gen-go-grpc@v1.6.2",
	"connectrpc.com/connect/cmd/protoc-gen-connect-go",
}

func main() {
	compiler := protocompile.Compiler{Resolver: protocompile.WithStandardImports(&protocompile.SourceResolver{})}
	files, err := compiler.Compile(context.Background(), "pay.proto")
	if err != nil {
		log.Fatal(err)
	}
	req := &pluginpb.CodeGeneratorRequest{FileToGenerate: []string{"pay.proto"}, Parameter: new("paths=source_relative")}
	for i := range files[0].Imports().Len() {
		req.ProtoFile = append(req.ProtoFile, protodesc.ToFileDescriptorProto(files[0].Imports().Get(i)))
	}
	req.ProtoFile = append(req.ProtoFile, protodesc.ToFileDescriptorProto(files[0]))
	for _, plugin := range plugins {
		if err := generate(plugin, req); err != nil {
			log.Fatalf("%s: %v", plugin, err)
		}
	}
}

func generate(plugin string, req *pluginpb.CodeGeneratorRequest) error {
	in, err := proto.Marshal(req)
	if err != nil {
		return err
	}
	cmd := exec.Command("go", "run", plugin)
	cmd.Stdin, cmd.Stderr = bytes.NewReader(in), os.Stderr
	out, err := cmd.Output()
	if err != nil {
		return err
	}
	var resp pluginpb.CodeGeneratorResponse
	if err := proto.Unmarshal(out, &resp); err != nil {
		return err
	}
	if resp.Error != nil {
		return errors.New(resp.GetError())
	}
	for _, file := range resp.File {
		name := file.GetName()
		if err := errors.Join(os.MkdirAll(filepath.Dir(name), 0o755), os.WriteFile(name, []byte(file.GetContent()), 0o644)); err != nil {
			return err
		}
	}
	return nil
}
