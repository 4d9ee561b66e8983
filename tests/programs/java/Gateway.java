package app;

import java.io.BufferedReader;
import java.io.IOException;
import java.io.InputStreamReader;
import java.net.InetAddress;
import java.net.InetSocketAddress;
import java.nio.ByteBuffer;
import java.nio.channels.ServerSocketChannel;
import java.nio.channels.SocketChannel;
import java.nio.charset.StandardCharsets;
import java.util.zip.Deflater;

/**
 * A service that compresses pages, together with its client.
 *
 * <p>Each request takes a new direct buffer and a new Deflater. The program warms up, prints "ready", reads a
 * number of requests from its input, makes so many over loopback, and exits.
 */
public final class Gateway {
    private static final int WARM_UP_REQUESTS = 20_000;
    private static final byte[] PAGE = page();

    public static void main(String[] arguments) throws IOException {
        ServerSocketChannel listener = ServerSocketChannel.open();
        listener.bind(new InetSocketAddress(InetAddress.getLoopbackAddress(), 0));
        SocketChannel client = SocketChannel.open(listener.getLocalAddress());
        SocketChannel connection = listener.accept();
        Thread server = new Thread(() -> serve(connection), "server");
        server.setDaemon(true);
        server.start();
        ask(client, WARM_UP_REQUESTS);
        System.out.println("ready");
        BufferedReader input = new BufferedReader(new InputStreamReader(System.in, StandardCharsets.US_ASCII));
        ask(client, Integer.parseInt(input.readLine()));
    }

    private static void ask(SocketChannel server, int requests) throws IOException {
        for (int i = 0; i < requests; i++) {
            server.write(ByteBuffer.wrap(PAGE));
            read(server, ByteBuffer.allocate(read(server, ByteBuffer.allocate(4)).getInt(0)));
        }
    }

    private static void serve(SocketChannel connection) {
        byte[] page = new byte[PAGE.length];
        byte[] compressed = new byte[2 * PAGE.length];
        try {
            while (true) {
                ByteBuffer request = read(connection, ByteBuffer.allocateDirect(PAGE.length));
                request.flip();
                request.get(page);
                int length = compress(page, compressed);
                ByteBuffer answer = ByteBuffer.allocateDirect(4 + length);
                answer.putInt(length).put(compressed, 0, length).flip();
                connection.write(answer);
            }
        } catch (IOException error) {
            System.err.println("the connection failed: " + error);
            System.exit(1);
        }
    }

    private static int compress(byte[] page, byte[] compressed) {
        Deflater deflater = new Deflater();
        try {
            deflater.setInput(page);
            deflater.finish();
            return deflater.deflate(compressed);
        } finally {
            deflater.end();
        }
    }

    /** Fills the buffer, and returns it. */
    private static ByteBuffer read(SocketChannel channel, ByteBuffer buffer) throws IOException {
        while (buffer.hasRemaining()) {
            if (channel.read(buffer) < 0) {
                throw new IOException("the peer has gone");
            }
        }
        return buffer;
    }

    /** About 16 KiB of JSON. */
    private static byte[] page() {
        StringBuilder text = new StringBuilder();
        for (int i = 0; i < 450; i++) {
            text.append("{\"id\": ").append(i * 7919).append(", \"name\": \"item ").append(i).append("\"}\n");
        }
        return text.toString().getBytes(StandardCharsets.US_ASCII);
    }
}
