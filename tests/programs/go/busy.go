// A JSON service together with its clients. It reads a number of requests, serves them, and exits.
package main

import (
	"encoding/json"
	"fmt"
	"io"
	"net"
	"net/http"
	_ "net/http/pprof"
	"strconv"
	"sync"
)

const clients = 8

func list(out http.ResponseWriter, _ *http.Request) {
	var rows []map[string]any
	for id := 0; id < 20; id++ {
		rows = append(rows, map[string]any{"id": id, "name": "row " + strconv.Itoa(id)})
	}
	json.NewEncoder(out).Encode(rows)
}

func main() {
	listener, _ := net.Listen("tcp", "127.0.0.1:0")
	http.HandleFunc("/", list)
	go http.Serve(listener, nil)
	fmt.Println("ready")
	var requests int
	fmt.Scan(&requests)
	client := http.Client{Transport: &http.Transport{MaxIdleConnsPerHost: clients}}
	var running sync.WaitGroup
	for range clients {
		running.Go(func() {
			for range requests / clients {
				answer, err := client.Get("http://" + listener.Addr().String())
				if err != nil {
					panic(err)
				}
				io.Copy(io.Discard, answer.Body)
				answer.Body.Close()
			}
		})
	}
	running.Wait()
}
