// Keeps memory through every kind of Go frame, and serves its own heap profile. It speaks as truth.h does.
package main

import (
	"bufio"
	"bytes"
	"fmt"
	"net"
	"net/http"
	_ "net/http/pprof"
	"os"
	"runtime"
	"runtime/debug"
	"strings"
)

var kept []any

func block(size int) []byte { return bytes.Repeat([]byte{1}, size) }

func inner(size int) []byte { return make([]byte, size) }

func outer(size int) []byte {
	data := inner(size)
	data[0], data[size-1] = 1, 1
	return data
}

type table struct{ rows map[int]string }

func (t table) Add(key int) { t.rows[key] = strings.Repeat("x", 300) }

func collect[T any](count int, value T) []*T {
	var all []*T
	for len(all) < count {
		copied := value
		all = append(all, &copied)
	}
	return all
}

//go:noinline
func descend(depth int) []byte {
	if depth == 0 {
		return block(4 << 20)
	}
	return descend(depth - 1)
}

func work() {
	var adder interface{ Add(int) } = &table{map[int]string{}}
	add, done := adder.Add, make(chan []byte)
	for key := 0; key < 20_000; key++ {
		add(key)
		kept = append(kept, outer(1000))
		block(5000)
	}
	go func(size int) { done <- block(size) }(8 << 20)
	kept = append(kept, adder, <-done, collect(20_000, [64]int{1}), descend(200))
}

// The profile then stays as it is, since no further collection runs.
func settle() {
	debug.SetGCPercent(-1)
	runtime.GC()
	runtime.GC()
	var stats runtime.MemStats
	runtime.ReadMemStats(&stats)
	fmt.Println("truth in_use", stats.HeapInuse)
	fmt.Println("truth idle", stats.HeapIdle-stats.HeapReleased)
}

func main() {
	listener, _ := net.Listen("tcp", "127.0.0.1:0")
	go http.Serve(listener, nil)
	work()
	fmt.Println("ready at", listener.Addr())
	for input := bufio.NewScanner(os.Stdin); input.Scan(); {
		kept = kept[len(kept)/2:]
		work()
		settle()
		fmt.Println("done")
	}
}
