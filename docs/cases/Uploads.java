import java.util.ArrayList;
import java.util.List;
import java.util.zip.Deflater;

/** A service that compresses uploads. It keeps each finished upload, and never ends its Deflater. */
public class Uploads {
    static final List<Deflater> finished = new ArrayList<>();

    static void compress(byte[] body) {
        Deflater deflater = new Deflater();
        deflater.setInput(body);
        deflater.finish();
        deflater.deflate(body);
        finished.add(deflater);
    }

    public static void main(String[] arguments) throws InterruptedException {
        byte[] body = new byte[100_000];
        for (int upload = 0; upload < 6000; upload++) {
            compress(body);
            Thread.sleep(100);
        }
    }
}
